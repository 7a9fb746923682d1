"""What each build needs of a worker, which GPU it asks for and got, and where it has failed."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("builds", sa.Column("needs", sa.Text, nullable=False, server_default=""))
    for name in ("pinned_device", "preferred_device", "device"):
        op.add_column("builds", sa.Column(name, sa.Text))
    op.add_column("builds", sa.Column("failed_on", sa.Text, nullable=False, server_default=""))
