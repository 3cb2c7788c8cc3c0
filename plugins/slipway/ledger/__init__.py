"""The ledger in Postgres: runs, submissions, builds, services, endpoints and GPU time.

A function that takes a `Ledger` is one transaction. The rows that it returns are copies: changing them stores nothing.
"""
