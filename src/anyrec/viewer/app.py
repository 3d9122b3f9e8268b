"""The viewer's pages, served to this machine's browsers alone. The address holds all of their state."""

import logging
import secrets
import socket
from typing import Any

import numpy as np
from flask import Flask, Response, abort, redirect, request, url_for
from werkzeug.serving import BaseWSGIServer, make_server
from werkzeug.wsgi import wrap_file

from anyrec.codecs.recordings import file_in, recording_type
from anyrec.dataset import Dataset
from anyrec.display.drawing import key_text, read_samples, tiles
from anyrec.display.fields import cards
from anyrec.display.pages import render
from anyrec.display.text import escaped, shown, spellings, unescaped
from anyrec.errors import DataError, Error, UsageError
from anyrec.lazy import cached_property
from anyrec.schema import Absent
from anyrec.storage.stretch import stream_of
from anyrec.threads import SERIAL, Pool
from anyrec.viewer.labels import Query, Search, SearchResult, chosen_classes, description

PAGE_SIZE = 60
CLASSES_ON_A_PAGE = 200
THUMBNAIL_SIDE = 192
MAX_SUGGESTED_CLASSES = 2000
MAX_POSITION_DIGITS = 18

TOKEN_BYTES = 24
HOSTS = ["127.0.0.1", "localhost"]  # on any port, which a tunnel may change. Other names are DNS rebinding
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src data:; media-src 'self'; style-src 'self'; script-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Site:
    """The pages of one dataset."""

    def __init__(self, dataset: Dataset, token: str) -> None:
        self._dataset = dataset
        self._source = dataset.source
        self._count = len(dataset)
        self._token = token
        self._search = Search(dataset.source)

    def add_to(self, app: Flask) -> None:
        """Register the pages and the error handlers."""
        app.add_url_rule("/", view_func=self.grid)
        app.add_url_rule("/sample/<int:position>", view_func=self.sample)
        app.add_url_rule("/sample/<int:position>/<int:number>", view_func=self.recording)
        for page in (self.jump, self.step, self.overview, self.classes, self.style, self.script):
            app.add_url_rule(f"/{page.__name__}", view_func=page)
        app.register_error_handler(Error, lambda error: (self._render("viewer", error=error), 500))
        app.register_error_handler(404, lambda error: (self._render("viewer", error=error.description), 404))

    def _render(self, page: str, **values: Any) -> str:
        return render(
            f"{page}.html",
            page=page,
            name=shown(self._source.info.name.rpartition("/")[2]),
            kind=f"{self._dataset.format}, {self._dataset.dialect}",
            count=self._count,
            token=self._token,
            url_for=url_for,
            filtered=_filtered,
            link=lambda name: url_for("grid", label=escaped(name)),
            **values,
        )

    def grid(self) -> Any:
        """Show the samples that match `label` and `text`, either from `start` on or back from `end`.

        `since` is where a search began that has found nothing yet. With `wrap`, it starts over at the end.
        """
        wanted = _filter()
        backwards = "end" in request.args and self._count > 0
        direction = "end" if backwards else "start"
        at = self._position(direction)
        since = self._position("since") if "since" in request.args else at
        wrap = request.args.get("wrap")
        found = self._search.page(wanted, at, PAGE_SIZE, backwards=backwards)
        if wrap and since and not found.positions and found.stopped is None:
            return redirect(_filtered("grid"))
        before, after = (found.stopped, since + 1) if backwards else (since - 1, found.stopped)
        anywhere = self._search.random_start(wanted, PAGE_SIZE)
        links = {"random": _filtered("grid", start=anywhere, wrap=1 if any(wanted) else None)}
        if before is not None and before >= 0 and (found.matches is None or (found.matches <= before).any()):
            links["previous"] = _filtered("grid", end=before)
        if after is not None and after < self._count and (found.matches is None or (found.matches >= after).any()):
            links["next"] = _filtered("grid", start=after)
        if found.timed_out:
            links["onwards"] = links.get("previous" if backwards else "next", "")
        if found.timed_out and not found.positions:
            links["onwards"] = _filtered("grid", **{direction: found.stopped}, since=since, wrap=wrap)
        return self._render(
            "grid",
            tiles=tiles(self._source, np.array(found.positions, np.int64), THUMBNAIL_SIDE),
            where=_describe_page(found),
            progress=self._describe_search(wanted, found, since, backwards=backwards),
            wanted=wanted,
            has_labels=self._search.labels.exist,
            classes=self._search.labels.classes[:MAX_SUGGESTED_CLASSES],
            **links,
        )

    def _describe_search(self, wanted: Query, found: SearchResult, since: int, *, backwards: bool) -> str:
        if found.timed_out and found.stopped is not None:
            first, last = (found.stopped + 1, since) if backwards else (since, found.stopped - 1)
            return f"Searched samples {first:,} to {last:,} of {self._count:,} so far."
        if not any(wanted):
            return "" if found.positions else "The dataset is empty."
        if found.stopped is not None:
            return ""
        is_whole = since == (self._count - 1 if backwards else 0)
        if not found.positions and (is_whole or (found.matches is not None and not len(found.matches))):
            return "No sample matches."
        place = "these" if found.positions else f"sample {since:,}"
        return f"No more matches {'before' if backwards else 'after'} {place}."

    def _position(self, name: str) -> int:
        return max(0, min(request.args.get(name, 0, type=int), self._count - 1))

    def step(self) -> Any:
        """Go from the sample `at` to the previous, the next or a random one that matches the filter."""
        wanted = _filter()
        at = self._position("at")
        way = request.args.get("way")
        backwards = way == "previous"
        starts = [at - 1 if backwards else at + 1]
        if way == "random":
            starts = [self._search.random_start(wanted, 1), 0]
        for start in starts:
            found = self._search.page(wanted, start, 1, backwards=backwards)
            if found.positions:
                return redirect(_filtered("sample", position=found.positions[0]))
            if found.timed_out:  # the grid shows how far the search has come
                onwards = {"end" if backwards else "start": found.stopped}
                return redirect(_filtered("grid", **onwards, since=start, wrap=1 if way == "random" else None))
        return redirect(_filtered("sample", position=at, last="before" if backwards else "after"))

    def jump(self) -> Any:
        """Go to the sample that `to` names. A key comes before a position, which `#` forces."""
        wanted = request.args.get("to", "")
        for text in (wanted, unescaped(wanted), wanted.strip()):
            for found in filter(None, map(self._source.find, spellings(text))):
                return redirect(url_for("sample", position=found[0]))
        digits = wanted.strip().lstrip("#").replace(",", "")
        is_number = digits.isascii() and digits.isdigit() and len(digits) <= MAX_POSITION_DIGITS
        if not is_number or int(digits) >= self._count:
            abort(404, f"No sample has the key or position {wanted}. Positions run from 0 to {self._count - 1:,}.")
        return redirect(url_for("sample", position=int(digits)))

    def sample(self, position: int) -> str:
        """Show every field of one sample, or why it cannot be read."""
        if position >= self._count:
            abort(404, f"The dataset has {self._count:,} samples, counted from 0.")
        with Pool() as pool:
            (sample,) = read_samples(self._source, np.array([position]), pool)
        wanted = _filter()
        values: dict[str, Any] = {"position": position, "key": key_text(self._source, position), "wanted": wanted}
        neighbours = {"previous": position - 1, "next": position + 1, "random": self._search.random_start(wanted, 1)}
        for way, at in neighbours.items():
            if 0 <= at < self._count:
                values[way] = _filtered("step", at=position, way=way) if any(wanted) else url_for("sample", position=at)
        if request.args.get("last") in ("before", "after"):
            values["progress"] = f"No more matches {request.args['last']} this one."
        if isinstance(sample, DataError):
            return self._render("sample", error=sample, **values)
        return self._render("sample", cards=cards(self._source, sample), **values)

    def recording(self, position: int, number: int) -> Any:
        """Serve the sound or video in a sample's field of this number, or the range of it that is asked for."""
        values = []
        if position < self._count:
            columns = self._source.fetch(np.array([position]), None, SERIAL.lazily(self._source.schema))
            values = [value for (value,) in columns.values() if value is not Absent.FIELD]
        if number >= len(values) or not recording_type(values[number])[1]:
            abort(404, "The sample has no such sound or video.")
        file = file_in(values[number])
        suffix, media_type = recording_type(file)
        response = Response(wrap_file(request.environ, stream_of(file)), mimetype=media_type, direct_passthrough=True)
        response.headers["Content-Disposition"] = f"inline; filename={position}{suffix}"
        response.content_length = len(file)
        return response.make_conditional(request, accept_ranges=True, complete_length=len(file))

    @cached_property
    def _description(self) -> dict[str, Any]:
        return description(self._source)

    def overview(self) -> str:
        """Show the dataset's files and fields, and charts of its classes and image sizes."""
        counts, notes = self._search.labels.class_counts()
        return self._render("overview", classes=counts, notes=notes, **self._description)

    def classes(self) -> str:
        """List the classes whose names hold `name`, in an `order`, from `start` on."""
        counts, notes = self._search.labels.class_counts()
        name, order = (request.args.get(part, "") for part in ("name", "order"))
        chosen = chosen_classes(counts, name, order)
        start = max(0, min(request.args.get("start", 0, type=int), len(chosen)))
        largest = max(counts.values(), default=0) or 1
        starts = {"previous": start - CLASSES_ON_A_PAGE, "next": start + CLASSES_ON_A_PAGE}
        return self._render(
            "classes",
            rows=[(name, size, size / largest) for name, size in chosen[start : start + CLASSES_ON_A_PAGE]],
            start=start,
            total=len(chosen),
            typed=name,
            order=order,
            notes=notes,
            **{
                way: url_for("classes", name=name, order=order, start=at)
                for way, at in starts.items()
                if 0 <= at < len(chosen)
            },
        )

    def style(self) -> Response:
        """Serve the style sheet."""
        return Response(render("style.css"), mimetype="text/css")

    def script(self) -> Response:
        """Serve the script for the keyboard."""
        return Response(render("keys.js"), mimetype="text/javascript")


def _filter() -> Query:
    return Query(request.args.get("label", ""), request.args.get("text", ""))


def _filtered(page: str, **values: Any) -> str:
    """Return a page's address with the present filter."""
    label, text = _filter()
    return url_for(page, label=label or None, text=text or None, **values)


def _describe_page(found: SearchResult) -> str:
    parts = []
    if found.positions:
        parts.append(f"{found.positions[0]:,} to {found.positions[-1]:,}")
    if found.matches is not None:
        parts.append(f"{len(found.matches):,} matching")
    return " · ".join(parts)


def start(dataset: Dataset, port: int) -> tuple[BaseWSGIServer, str]:
    """Return a server that listens already, and its address with the token."""
    app = Flask(__name__, static_folder=None)
    token = secrets.token_urlsafe(TOKEN_BYTES)

    @app.before_request
    def guard() -> None:
        if request.headers.get("Host", "").partition(":")[0].lower() not in HOSTS:
            abort(403, "The viewer answers only at 127.0.0.1 and localhost.")
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "Use the whole address that `anyrec view` printed, with its token.")

    @app.url_defaults
    def add_token(_: str, values: dict[str, Any]) -> None:
        values["token"] = token

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    Site(dataset, token).add_to(app)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # each request's line would hold the token
    try:
        with socket.create_server((HOSTS[0], port)) as listener:
            server = make_server(HOSTS[0], port, app, threaded=True, fd=listener.fileno())
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} ({error.strerror}); choose another with --port") from None
    return server, f"http://{HOSTS[0]}:{server.port}/?token={token}"
