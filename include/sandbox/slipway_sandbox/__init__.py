"""The whole stack on one machine: real servers on loopback, and stand-ins for a node and for KServe's controller."""
