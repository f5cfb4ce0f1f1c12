"""`install` puts this folder on the import path, which is how a new process comes to find Fuseline first."""
