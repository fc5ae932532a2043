"""The embedded Postgres server, used when no database URL is set."""
