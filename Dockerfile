# Airflow with Slipway's DAGs and plugin, and no torch.
ARG BASE_IMAGE=apache/airflow:3.3.2-python3.11
FROM ${BASE_IMAGE}

# The base image's `airflow` user, by number so that Kubernetes can see that it is not root.
USER 50000
COPY --chown=50000:0 . /tmp/slipway
RUN pip install --no-cache-dir --constraint /tmp/slipway/constraints.txt '/tmp/slipway[airflow]' \
    && rm -r /tmp/slipway
COPY --chown=50000:0 dags /opt/airflow/dags
# With its examples on, Airflow looks for ours under a guessed module name, and logs an error.
ENV AIRFLOW__CORE__LOAD_EXAMPLES=False
