"""The ledger in Postgres: runs, submissions, their history, builds and claims.

Each public function is one transaction. Rows that come back are snapshots: changing one changes nothing.
"""
