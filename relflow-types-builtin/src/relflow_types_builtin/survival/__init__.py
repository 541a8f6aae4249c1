"""TimeToEvent: waits that may have been cut short."""
