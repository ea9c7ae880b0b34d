"""Services."""

from alembic import op
from sqlalchemy import Column, String, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table("services", Column("name", String, primary_key=True), Column("doc", Text, nullable=False))
