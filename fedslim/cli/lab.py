"""`fedslim lab`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fedslim.cli import options

app = Typer(help="Deploy on real machines.", no_args_is_help=True)
Lab = Annotated[Path, Argument(metavar="LAB", help="The lab's folder, on the server's machine.")]
Site = Annotated[str, Argument(metavar="NAME", help="The site's name.")]


@app.command("init")
def init_lab(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    server: Annotated[str, Option(metavar="HOST[:PORT]", help="Where the sites reach this machine.")],
    sites: Annotated[str, Option(metavar="A,B,...", help="The sites' names.")],
    control_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="PORT", help="The operator's port, on 127.0.0.1.")
    ] = None,
) -> None:
    """Write a bundle for the server and one for each site."""
    from fedslim_app.lab.bundles import create_lab
    from fedslim_app.lab.config import DEFAULT_CONTROL_PORT
    from tasks.name_lists import split_names

    bundle = create_lab(directory, server, split_names(sites), control_port or DEFAULT_CONTROL_PORT)
    print(
        f"1. On this machine, open TCP port {bundle.read_config().port} and run {bundle.start_script}\n"
        f"2. Move each folder in {directory / 'sites'} to its site. It holds that site's private key.\n"
        "3. At each site, name its recordings in site.toml and run start.sh\n"
        f"4. On this machine: fedslim run --lab {directory}"
    )


@app.command("start")
def start_bundle(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The server's folder, or a site's.")],
) -> None:
    """Run a bundle until it is stopped. This is what its start.sh does."""
    from fedslim_app.lab.services import serve_bundle

    serve_bundle(bundle)


@app.command("add-site")
def add_site(lab: Lab, site: Site) -> None:
    """Write a bundle for a new site. A running server admits it at once."""
    from fedslim_app.lab import sites

    bundle = sites.add_site(lab, site)
    print(
        f"1. Move {bundle.path} to its site. It holds that site's private key.\n"
        "2. There, name its recordings in site.toml and run start.sh\n"
        f"3. On this machine: fedslim run --lab {lab} --from EARLIER_RUN, "
        f"which asks only {site}; or a fresh run"
    )


@app.command("revoke")
def revoke_key(lab: Lab, site: Site) -> None:
    """Withdraw a site's key for good. A running server cuts the site off at once."""
    from fedslim_app.lab.sites import revoke_site

    if revoke_site(lab, site):
        print(f"{site} is revoked and cut off.")
    else:
        print(f"{site} is revoked. The server is not running, and will refuse it once it is.")
    print(
        f"Earlier runs keep its statistics. `fedslim run --from RUN --set drop-sites={site}` goes on without."
    )


@app.command("status")
def print_status(
    lab: Lab,
    output: options.TableOrJsonOption = options.TableOrJson.TABLE,
) -> None:
    """Show which sites are connected, since when, and with which version of fedslim."""
    from fedslim_app.lab.sites import query_site_statuses

    statuses = query_site_statuses(lab)
    if output is options.TableOrJson.JSON:
        entries = [vars(site) | {"since": site.since and site.since.isoformat()} for site in statuses]
        print(json.dumps(entries, indent=1))
        return
    rows = [("Site", "State", "Since", "fedslim")]
    for site in statuses:
        state = "connected" if site.connected else "away" if site.since else "not seen"
        since = f"{site.since.astimezone():%Y-%m-%d %H:%M:%S %z}" if site.since else "-"
        rows.append((site.site, state, since, site.version or ("unknown" if site.since else "-")))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


@app.command("rehearse")
@options.add_shared_options
def run_rehearsal(overrides: options.Overrides) -> None:
    """Train as `run` does, on a real SuperLink and SuperNodes that all live on this machine."""
    from fedslim_app.lab import rehearsal

    options.print_result(rehearsal.run_rehearsal(overrides, options.print_line))
