"""The SQL conditions of `where`, which Polars evaluates on the table of frames."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import polars as pl

from devkit.arrays import Bools
from devkit.errors import RequestError

MAX_CHARACTERS = 100_000
_MAX_OPERATORS = 500  # Polars recurses for each, and a much deeper expression overflows its stack
# Comments, and the ways of quoting on which SQL dialects differ, match no token. So Polars cannot
# take for code what is taken for a quoted text here.
_TOKEN = re.compile(
    r"""\s*((?<![\w&])'(?:[^'\\]|\\[^'\\])*'|"[\w ]*"|[\w.]+|[<>=!]=|<>|!?~\*?|::|\|\|"""
    r"""|(?!--|/\*)[-+*/%<>=(),&|])"""
)
_QUERY_WORDS = {"select", "from", "with", "values", "table", "join", "columns"}
_IS_DISTINCT = "distinct", "from"
_COMPARISONS = {"<", "<=", ">", ">=", "=", "==", "!=", "<>"}
_SEPARATORS = {"and", "or", "xor", "when", "then", "else", "end", ","}
_UNQUOTED_SCENE = re.compile(r"\d{8}_\d{6}")
_NAME_COLUMNS = {"scene", "camera", "split"}
_NAME_TESTS = {"=", "==", "!=", "<>", "not", "in", "(", ","}
_EXAMPLE = "camera = 'front_center' and brightness < 0.2"


class Condition:
    """An SQL expression that is true or false for each frame. It can read nothing but columns.

    Args:
        text: The expression, such as `boxes_car > 2 and split = 'val'`.
        resolve: The function that gives the column for a name as it was typed, or raises.

    Attributes:
        columns: The names of the columns that the expression uses.
        names: Each scene, camera or split that it tests for, as the column and the quoted text.

    Raises:
        RequestError: The text is no valid expression, holds a query, or names an unknown column.
    """

    def __init__(self, text: str, resolve: Callable[[str], str]) -> None:
        if not isinstance(text, str) or not text.strip():
            raise RequestError(f"where takes an SQL condition as text, such as: {_EXAMPLE}")
        self._text = text
        # Polars opens the files of a subquery while it parses, so this check comes first.
        tokens = self._tokens()
        self._check([token.upper().lower() for token in tokens])  # SQL compares in upper case
        self.names = list(_tested_names(tokens))
        with self._explained():
            self._expression = pl.sql_expr(f"({text})")  # without them, `< 15 m` would be an alias
        if self._expression.meta.has_multiple_outputs():
            raise self._invalid("it stands for several columns")
        self._typed = {n: self._column(n, resolve) for n in self._expression.meta.root_names()}
        self.columns = list(dict.fromkeys(self._typed.values()))

    def mask(self, table: pl.DataFrame) -> Bools:
        """Evaluate the condition.

        Args:
            table: A table with at least `columns`, and with any other column if there are none.

        Returns:
            The (N,) mask of the rows for which it is true. As in SQL, null is not true.

        Raises:
            RequestError: The types do not fit, or the result is not true or false.
        """
        # Counts become floats, since SQL would round `boxes_car / boxes_truck` down.
        inputs = {
            typed: pl.col(name).cast(pl.Float64)
            if table.schema[name].is_integer() and name != "timestamp_us"
            else pl.col(name)
            for typed, name in self._typed.items()
        }
        with self._explained():
            result = table.with_columns(**inputs).with_columns(__kept=self._expression)["__kept"]
        if result.dtype != pl.Boolean:
            raise self._invalid(f"it gives {result.dtype} values, not true or false")
        return result.fill_null(False).to_numpy()

    def _tokens(self) -> list[str]:
        if len(self._text) > MAX_CHARACTERS:
            raise self._invalid(f"it is longer than {MAX_CHARACTERS:,} characters. Use --keys")
        text, tokens, place = self._text.rstrip(), [], 0
        while place < len(text):
            if not (match := _TOKEN.match(text, place)):
                rest = text[place:].lstrip()[:20]
                raise self._invalid(f"it cannot be read from {rest!r} on. Texts take 'quotes'")
            tokens.append(match[1])
            place = match.end()
        return tokens

    def _check(self, tokens: list[str]) -> None:
        """Refuse queries, and chains such as `1 < x < 3`, which SQL reads as `(1 < x) < 3`."""
        has_compared = [False]  # for each open parenthesis
        for before, token in pairwise(["", *tokens]):
            if _QUERY_WORDS.intersection(token.split(".")) and (before, token) != _IS_DISTINCT:
                raise self._invalid(
                    f"{token.upper()} is not allowed, since it may use only columns"
                )
            if token in ("none", "nan") or (token == "null" and before in _COMPARISONS):
                raise self._invalid("a missing value is tested by IS NULL or IS NOT NULL")
            if _UNQUOTED_SCENE.fullmatch(token):
                raise self._invalid(f"a text takes single quotes: '{token}'")
            if token == "(":
                has_compared.append(False)
            elif token == ")":
                if len(has_compared) == 1:
                    raise self._invalid("it closes a parenthesis that is not open")
                has_compared.pop()
            elif token in _COMPARISONS and has_compared[-1]:
                raise self._invalid("comparisons must be joined by AND or OR")
            elif token in _COMPARISONS or token in _SEPARATORS:
                has_compared[-1] = token in _COMPARISONS
        # The items of a list do not nest, so they are not counted.
        if sum("," not in pair for pair in pairwise(tokens)) > 2 * _MAX_OPERATORS:
            raise self._invalid(f"it has over {_MAX_OPERATORS} operators. Use IN (...) or --keys")

    def _column(self, typed: str, resolve: Callable[[str], str]) -> str:
        try:
            return resolve(typed)
        except RequestError as error:
            if re.search(rf'[=>]\s*"?{re.escape(typed)}\b|"{re.escape(typed)}"', self._text):
                raise RequestError(f"{error} A text takes single quotes: '{typed}'.") from None
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._invalid(str(error).partition("\n")[0].rstrip(".")[:200]) from None

    def _invalid(self, cause: str) -> RequestError:
        shown = self._text if len(self._text) < 200 else f"{self._text[:200]}..."
        return RequestError(f"The condition {shown!r} is invalid: {cause}. A valid one: {_EXAMPLE}")


def _tested_names(tokens: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the column and each text of tests such as `split != 'val'` and `camera in (...)`."""
    column = None
    for before, token in pairwise(["", *tokens]):
        word = token.strip('"').lower()
        if word in _NAME_COLUMNS:
            column = word
        elif column and token.startswith("'"):
            yield column, token[1:-1]
        elif word not in _NAME_TESTS or (word == "," and not before.startswith("'")):
            column = None
