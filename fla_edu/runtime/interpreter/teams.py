"""The teams of a Gluon kernel, as threads that take turns. See `gluon.py`."""

import contextvars
import inspect
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fla_edu.runtime import readers

MOST_TEAMS = 4
last_first = contextvars.ContextVar("last_first", default=False)  # which of the teams that can run does so


class Hazard(Exception):
    """A kernel does something whose result on a GPU would be a matter of luck, or would never come."""


class Team:
    def __init__(self, name: str, number: int, warps: int) -> None:
        self.name, self.number, self.warps = name, number, warps
        self.clock = np.zeros(MOST_TEAMS, np.int32)  # how far it knows each team to have come
        self.clock[number] = 1
        self.products: list[Any] = []  # these three are under way
        self.copies: list[Any] = []
        self.stores: list[Any] = []
        self.loads: list[Any] = []  # of the TMA unit, for all teams: any of them may be the one to wait
        self.unfenced: list[Any] = []
        self.draining: list[Any] = []  # tiles that one warp's product has finished reading, but perhaps not another's
        self.ready: Callable[[], bool] = lambda: True
        self.place, self.ended, self.turns = "", False, Turns([self])

    def wait_until(self, ready: Callable[[], bool]) -> None:
        own = readers.frames(traceback.walk_stack(inspect.currentframe()))
        self.ready, self.place = ready, f" at line {own[0][1].line}, `{own[0][1].code}`" if own else ""
        self.turns.hand_over()
        self.turns.wait()

    def end(self) -> None:
        require(not (self.products or self.copies or self.stores), "it ended with work under way")


team: contextvars.ContextVar[Team] = contextvars.ContextVar("team")


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Hazard(f"{team.get().name}: {message}")


class Turns:
    """One team runs at a time, until it has to wait."""

    def __init__(self, teams: Sequence[Team]) -> None:
        self.teams, self.changed = teams, threading.Condition()
        self.running: Team | None = teams[0]
        self.failure: BaseException | None = None

    def hand_over(self) -> None:
        with self.changed:
            waiting = [other for other in self.teams if not other.ended]
            self.running = next((other for other in waiting if other.ready()), None)
            if waiting and self.running is None and self.failure is None:
                self.failure = Hazard(f"deadlock: {'; '.join(f'{one.name} waits{one.place}' for one in waiting)}")
            self.changed.notify_all()

    def wait(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.running is team.get() or self.failure)
        if self.failure:
            raise self.failure

    def run(self, me: Team, job: Callable[..., None], arguments: Sequence[Any]) -> None:
        team.set(me)
        me.turns = self
        try:
            self.wait()
            job(*arguments)
            me.end()
        except BaseException as error:
            self.failure = self.failure or error
        me.ended = True
        self.hand_over()


def specialise(jobs: Sequence[tuple[Any, Any]], warps: Sequence[int], registers: Sequence[int]) -> None:
    """The first job is that of the kernel's own warps. Every team sees what those did before."""
    kernel = team.get()
    teams = [Team(job.__name__, n, [kernel.warps, *warps][n]) for n, (job, _) in enumerate(jobs)]
    for one in teams:
        one.clock[0] = kernel.clock[0] + (one.number == 0)
        one.loads = kernel.loads
    turns = Turns(teams[::-1] if last_first.get() else teams)
    with ThreadPoolExecutor(len(teams)) as threads:
        for me, job in zip(teams, jobs, strict=True):
            threads.submit(contextvars.copy_context().run, turns.run, me, *job)
    if turns.failure:
        raise turns.failure
