"""Child processes that cannot outlive the run, and messages to and from them."""
