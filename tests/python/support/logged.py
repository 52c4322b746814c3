"""Collects what gradwire logs."""

import logging


class Logged(logging.Handler):
    """The messages that reach the logger `gradwire` from now on."""

    def __init__(self, level=logging.WARNING):
        super().__init__()
        self.messages = []
        logging.getLogger("gradwire").setLevel(level)
        logging.getLogger("gradwire").addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())
