"""The sections of an audit. Each is a module here, and a template in `reporting/templates`."""
