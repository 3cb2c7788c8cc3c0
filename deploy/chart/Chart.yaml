apiVersion: v2
name: slipway
description: All that Slipway puts in a cluster, beside Airflow. `slipway init` writes its values.
type: application
version: 0.3.0
appVersion: "0.3.0"
