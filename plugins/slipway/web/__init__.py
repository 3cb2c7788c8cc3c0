"""The Airflow plugin: JSON routes under /slipway/api/, and pages."""
