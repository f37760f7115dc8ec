//! Hosts, slots, processes, containers and local admission.
