"""The transducer losses."""
