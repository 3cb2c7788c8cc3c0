"""The connection through which any Airflow's DAGs reach a Slipway."""

from airflow.sdk import BaseHook

from slipway.client import Client, SlipwayError


class SlipwayHook(BaseHook):
    """Its host is the address of Slipway's Airflow. Without a login, its password is a token."""

    conn_name_attr = "slipway_conn_id"
    default_conn_name = "slipway_default"
    conn_type = "slipway"
    hook_name = "Slipway"

    def __init__(self, slipway_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.slipway_conn_id = slipway_conn_id

    def get_conn(self) -> Client:
        """Close it, or use it in a `with`."""
        found = self.get_connection(self.slipway_conn_id)
        host = (found.host or "").rstrip("/")
        url = host if "://" in host else f"{found.schema or 'https'}://{host}"
        url += f":{found.port}" if found.port else ""
        return Client(url, found.login, found.password, token=None if found.login else found.password)

    def test_connection(self) -> tuple[bool, str]:
        try:
            with self.get_conn() as client:
                client.submissions(limit=1)
        except SlipwayError as error:
            return False, str(error)
        return True, "Slipway answers."
