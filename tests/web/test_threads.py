from inspect import iscoroutinefunction
from itertools import chain

from slipway.web.app import ROUTERS, create_app


def calls_of(dependant):
    return [dependant.call, *(call for inner in dependant.dependencies for call in calls_of(inner))]


def test_no_route_or_dependency_of_ours_runs_on_airflows_threads():
    app = create_app()
    every = [route for router in (*chain(*ROUTERS.values()), app) for route in router.routes]
    calls = [call for route in every if hasattr(route, "dependant") for call in calls_of(route.dependant)]
    calls += [depends.dependency for depends in app.router.dependencies]
    ours = [call for call in calls if call.__module__.startswith("slipway")]
    assert len(ours) > 20
    assert [call for call in ours if not iscoroutinefunction(call)] == []
