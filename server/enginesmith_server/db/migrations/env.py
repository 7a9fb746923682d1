"""Alembic's entry point. `schema.py` passes a connection that is in a transaction and holds the write lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
