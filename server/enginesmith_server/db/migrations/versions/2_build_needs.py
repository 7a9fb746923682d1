"""What each build needs of a worker."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("builds", sa.Column("needs", sa.Text, nullable=False, server_default=""))
