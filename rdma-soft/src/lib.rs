//! A software verbs device for processes on one host.
