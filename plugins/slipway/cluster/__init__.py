"""Kubernetes and KServe: manifests, sizing, status and checks."""
