"""The converters from and to other libraries."""
