"""What earlier releases stored still loads."""
