"""Access tokens. Only their hashes are stored; the secrets are random, so a plain SHA-256 is enough."""

from __future__ import annotations

import secrets
from datetime import datetime
from enum import Enum

from sqlalchemy import bindparam, exists, select

from enginesmith_server.db.database import Database, as_datetime, key_of, storable
from enginesmith_server.db.lookups import Lookups
from enginesmith_server.db.tables import tokens
from enginesmith_server.settings import Settings
from enginesmith_shared.errors import InputError, did_you_mean
from enginesmith_shared.formats.records import Record

_ANY_EVER = select(exists(tokens.select()))
_ROLE = select(tokens.c.role).where(tokens.c.secret_hash == bindparam("hash"), tokens.c.revoked_at.is_(None))


class Role(str, Enum):
    READ = "read"
    """Sees jobs, logs, bundles, workers and metrics."""
    SUBMIT = "submit"
    """Reads, and also uploads, submits, cancels and retries."""
    WORKER = "worker"
    """Takes builds and moves their files."""
    ADMIN = "admin"
    """Does all of that."""


class TokenInfo(Record):
    id: str
    name: str
    role: Role
    created_at: datetime
    revoked_at: datetime | None


def parse_role(text: str) -> Role:
    names = [role.value for role in Role]
    if text.strip().lower() not in names:
        raise InputError(f"unknown role {text!r}", f"{did_you_mean(text, names)}the roles are {', '.join(names)}")
    return Role(text.strip().lower())


def create_token(database: Database, name: str, role: Role) -> tuple[TokenInfo, str]:
    """The token, and its secret, which cannot be had again."""
    secret, token_id = f"esm_{secrets.token_hex(24)}", secrets.token_hex(4)
    with database.write() as transaction:
        transaction.put(
            tokens,
            id=token_id,
            secret_hash=key_of(secret),
            name=storable(name),
            role=role.value,
            created_at=transaction.now,
        )
    return next(token for token in list_tokens(database) if token.id == token_id), secret


def list_tokens(database: Database) -> list[TokenInfo]:
    with database.read() as sql:
        return [
            TokenInfo(
                id=row.id,
                name=row.name,
                role=row.role,
                created_at=as_datetime(row.created_at),
                revoked_at=row.revoked_at and as_datetime(row.revoked_at),
            )
            for row in sql.execute(select(tokens).order_by(tokens.c.created_at))
        ]


def revoke_token(database: Database, which: str) -> TokenInfo:
    """`which` is a token's id, its name or its secret. Its row stays, so the gateway goes on asking for tokens."""
    with database.write() as transaction:
        text = storable(which)
        named = (tokens.c.id == text) | (tokens.c.name == text) | (tokens.c.secret_hash == key_of(which))
        rows = transaction.sql.execute(select(tokens).where(named)).all()
        active = [row.id for row in rows if row.revoked_at is None]
        if not rows:
            raise InputError(f"there is no token {which!r}", "enginesmith token list shows their ids and names")
        if len(active) > 1:
            raise InputError(f"{len(active)} tokens are named {which!r}", f"name one by its id: {', '.join(active)}")
        transaction.sql.execute(tokens.update().where(tokens.c.id.in_(active)).values(revoked_at=transaction.now))
    token_id = active[0] if active else rows[0].id
    return next(token for token in list_tokens(database) if token.id == token_id)


class Tokens:
    """What a running gateway asks about tokens. Only a yes to `required` is remembered, so changes apply at once."""

    def __init__(self, database: Database, lookups: Lookups, settings: Settings) -> None:
        self._database = database
        self._lookups = lookups
        self._own_hash = key_of(settings.own_token) if settings.own_token else None
        self.known_required = settings.embedded

    def required(self) -> bool:
        """Whether a token was ever created. Revoking them all does not open the gateway again."""
        with self._database.read() as sql:
            return self.known_required or bool(sql.scalar(_ANY_EVER))

    async def required_now(self) -> bool:
        """`required`, for the event loop."""
        if not self.known_required and (row := await self._lookups.row(_ANY_EVER)) and row[0]:
            self.known_required = True
        return self.known_required

    async def role_of(self, secret: str) -> Role | None:
        secret_hash = key_of(secret)
        if secret_hash == self._own_hash:
            return Role.ADMIN
        row = await self._lookups.row(_ROLE, hash=secret_hash)
        return Role(row[0]) if row else None
