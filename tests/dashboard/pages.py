"""Finding things on the dashboard's pages."""

from enginesmith_server.tokens import Role, create_token


def open_job(page, service, job):
    page.goto(f"{service.base_url}/#/jobs/{job['id']}")


def state(page):
    return page.locator(".state .badge").first


def button(page, name):
    return page.get_by_role("button", name=name)


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title))


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def token_for(service, name, role):
    return create_token(service.gateway.database, name, Role(role))[1]


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
