"""Slipway in Airflow: hooks, operators, triggers and the steps that they run."""
