"""Python forms of the builtins that call back into Python, or that would hide arithmetic on tensors and sizes."""

from collections import OrderedDict, defaultdict, deque

STAND_INS = {}


def stands_in_for(*natives):
    def register(function):
        STAND_INS.update(dict.fromkeys(natives, function))
        return function

    return register


@stands_in_for(all)
def all_(items, /):
    for item in items:
        if not item:
            return False
    return True


@stands_in_for(any)
def any_(items, /):
    for item in items:
        if item:
            return True
    return False


@stands_in_for(sum)
def sum_(items, /, start=0):
    if isinstance(start, str | bytes | bytearray):
        fail_natively(sum, (), start)
    # CPython makes up for the rounding of floats, so numbers are given back to it as a list, in case they are fixed.
    numbers = [] if type(items) is not list and type(start) in (int, float) else None
    for item in items:
        if numbers is not None and type(item) in (int, float, bool):
            numbers.append(item)
        else:
            start, numbers = (sum(numbers, start) if numbers else start) + item, None
    return sum(numbers, start) if numbers else start


@stands_in_for(math.prod)
def prod(items, /, *, start=1):
    for item in items:
        start = start * item
    return start


def extreme(native, beats, candidates, key, default):
    if len(candidates) != 1 and default is not MISSING:
        fail_natively(functools.partial(native, default=None), *candidates)
    if not candidates:
        fail_natively(native)
    best = best_rank = MISSING
    for item in candidates[0] if len(candidates) == 1 else candidates:
        rank = item if key is None else key(item)
        if key is None and type(item) is type(best) and type(item) in (int, float):
            best = best_rank = native(best, item)
        elif best is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is MISSING:
        return native(()) if default is MISSING else default
    return best


STAND_INS[max] = lambda *candidates, key=None, default=MISSING: extreme(max, operator.gt, candidates, key, default)
STAND_INS[min] = lambda *candidates, key=None, default=MISSING: extreme(min, operator.lt, candidates, key, default)


def order_of(ranks, reverse):
    """The positions of `ranks` in sorted order. The recorder answers this itself where they are plain values."""
    order = []
    for position, rank in enumerate(ranks):
        low, high = 0, len(order)
        while low < high:
            middle = (low + high) // 2
            before = ranks[order[middle]] < rank if reverse else rank < ranks[order[middle]]
            low, high = (low, middle) if before else (middle + 1, high)
        order.insert(low, position)
    return order


def plain_order(ranks, reverse):
    return sorted(range(len(ranks)), key=ranks.__getitem__, reverse=reverse)


@stands_in_for(sorted)
def sorted_(items, /, *, key=None, reverse=False):
    items = list(items)
    ranks = items if key is None else [key(item) for item in items]
    return [items[position] for position in order_of(ranks, reverse)]


@stands_in_for(list.sort)
def sort(items, /, *, key=None, reverse=False):
    list.__setitem__(items, slice(None), sorted_(list.copy(items), key=key, reverse=reverse))


def check_even(iterators, ended):
    """Has a strict `zip` complain, unless it is the first iterator that has ended and the others end too."""
    if ended:
        fail_natively(tuple, zip(*[[0]] * ended, [], strict=True))
    for position in range(1, len(iterators)):
        if next(iterators[position], DONE) is not DONE:
            fail_natively(tuple, zip(*[[]] * position, [0], strict=True))


def lockstep(iterators, strict):
    while iterators:
        row = []
        for iterator in iterators:
            if (item := next(iterator, DONE)) is DONE:
                if strict:
                    check_even(iterators, len(row))
                return
            row.append(item)
        yield tuple(row)


@stands_in_for(zip)
def zip_(*iterables, strict=False):
    iterators = [iter(iterable) for iterable in iterables]
    if all_([is_transparent(iterator) for iterator in iterators]):
        return zip(*iterators, strict=strict)
    return lockstep(iterators, strict)


@stands_in_for(enumerate)
def enumerate_(iterable, start=0):
    iterator = iter(iterable)
    return enumerate(iterator, start) if is_transparent(iterator) else lockstep([count(start), iterator], False)


@stands_in_for(map)
def map_(function, first, /, *others):
    if others:
        return (function(*row) for row in zip(first, *others))
    return (function(item) for item in first)


@stands_in_for(filter)
def filter_(test, items, /):
    return (item for item in items if (item if test is None else test(item)))


@stands_in_for(functools.reduce)
def reduce(function, items, total=MISSING, /):
    for item in items:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


PLACEHOLDER = getattr(functools, "Placeholder", MISSING)


@stands_in_for(functools.partial.__call__)
def call_partial(self, /, *args, **kwargs):
    given = self.args
    if holes := [position for position, item in enumerate(given) if item is PLACEHOLDER]:
        if len(args) < len(holes):
            fail_natively(self, *args)
        given = [args[holes.index(at)] if at in holes else item for at, item in enumerate(given)]
    return self.func(*given, *args[len(holes) :], **{**self.keywords, **kwargs})


@stands_in_for(staticmethod.__call__)
def call_static(self, /, *args, **kwargs):
    return self.__func__(*args, **kwargs)


def pick(get, keys):
    return (lambda owner: get(owner, keys[0])) if len(keys) == 1 else lambda owner: tuple([get(owner, k) for k in keys])


STAND_INS[operator.itemgetter] = lambda *keys: pick(operator.getitem, keys)
STAND_INS[operator.attrgetter] = lambda *paths: pick(lambda owner, path: reduce(getattr, path.split("."), owner), paths)
STAND_INS[operator.methodcaller] = lambda name, /, *a, **k: lambda owner: getattr(owner, name)(*a, **k)
STAND_INS[operator.call] = lambda callee, /, *args, **kwargs: callee(*args, **kwargs)
STAND_INS[pow] = lambda base, exp: base**exp


@stands_in_for(vars)
def vars_(owner, /):
    if (attributes := getattr(owner, "__dict__", MISSING)) is MISSING:
        fail_natively(vars, None)
    return attributes


@stands_in_for(divmod)
def divmod_(left, right, /):
    if type(left) in (int, float) and type(right) in (int, float) and right:
        return left // right, left % right
    return binary(left, right, "__divmod__", "__rdivmod__", None, "divmod()")


@stands_in_for(itertools.count)
def count(start=0, step=1):
    while True:
        yield start
        start = start + step


@stands_in_for(itertools.repeat)
def repeat(object, times=None):
    return (object for _ in (count() if times is None else range(times)))


@stands_in_for(itertools.cycle)
def cycle(items, /):
    seen = []
    for item in items:
        seen.append(item)
        yield item
    while seen:
        yield from seen


def flatten(iterables):
    return (item for iterable in iterables for item in iterable)


STAND_INS[itertools.chain] = lambda *iterables: flatten(iterables)
STAND_INS[vars(itertools.chain)["from_iterable"]] = lambda _, iterables: flatten(iterables)
STAND_INS[itertools.starmap] = lambda function, rows, /: (function(*row) for row in rows)
STAND_INS[itertools.compress] = lambda data, selectors: (item for item, keep in zip(data, selectors) if keep)
STAND_INS[itertools.filterfalse] = lambda test, items, /: (x for x in items if not (x if test is None else test(x)))


@stands_in_for(itertools.islice)
def islice(items, /, *bounds):
    bounds = slice(*bounds)
    start, step = bounds.start or 0, 1 if bounds.step is None else bounds.step
    if start < 0 or step < 1 or (bounds.stop or 0) < 0:
        raise ValueError("Indices for islice() must be None or an integer: 0 <= x <= sys.maxsize.")
    positions = count() if bounds.stop is None else range(max(start, bounds.stop))
    return (item for at, item in zip(positions, items) if at >= start and (at - start) % step == 0)


@stands_in_for(itertools.accumulate)
def accumulate(iterable, func=None, *, initial=None):
    total = MISSING if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is MISSING else total + item if func is None else func(total, item)
        yield total


@stands_in_for(itertools.takewhile)
def takewhile(test, items, /):
    for item in items:
        if not test(item):
            return
        yield item


@stands_in_for(itertools.dropwhile)
def dropwhile(test, items, /):
    dropping = True
    for item in items:
        dropping = dropping and test(item)
        if not dropping:
            yield item


@stands_in_for(itertools.pairwise)
def pairwise(items, /):
    previous = MISSING
    for item in items:
        if previous is not MISSING:
            yield previous, item
        previous = item


@stands_in_for(itertools.zip_longest)
def zip_longest(*iterables, fillvalue=None):
    def rows(iterators):
        while True:
            row = [next(iterator, MISSING) for iterator in iterators]
            if all_([item is MISSING for item in row]):
                return
            yield tuple([fillvalue if item is MISSING else item for item in row])

    return rows([iter(iterable) for iterable in iterables])


@stands_in_for(itertools.groupby)
def groupby(iterable, key=None):
    source, item, rank, current = iter(iterable), MISSING, MISSING, None

    def fetch():
        nonlocal item, rank
        if (item := next(source, MISSING)) is not MISSING:
            rank = item if key is None else key(item)
        return item is not MISSING

    def members(turn, wanted):
        nonlocal item
        while current is turn and (item is not MISSING or fetch()) and same(wanted, rank):
            member, item = item, MISSING
            yield member

    def groups(wanted):
        nonlocal current
        while True:
            current = None
            while item is MISSING or wanted is not MISSING and same(wanted, rank):
                if not fetch():
                    return
            current, wanted = [], rank
            yield wanted, members(current, wanted)

    return groups(MISSING)


def index_choices(choose, *args):
    """Lists a combinatoric iterator over ranges, or gives None if it is long. The recorder calls this natively."""
    limit = 1 << 14
    rows = list(itertools.islice(choose(*args), limit))
    return rows if len(rows) < limit else None


@stands_in_for(itertools.product)
def product(*iterables, repeat=1):
    if repeat < 0:
        raise ValueError("repeat argument cannot be negative")
    pools = [tuple(iterable) for iterable in iterables] * repeat
    if (rows := index_choices(itertools.product, *[range(len(pool)) for pool in pools])) is None:
        return natively(itertools.product, *pools)
    return (tuple([pool[at] for pool, at in zip(pools, row)]) for row in rows)


def selections(choose):
    def select(iterable, r=None):
        pool = tuple(iterable)
        if (rows := index_choices(choose, range(len(pool)), r)) is None:
            return natively(choose, pool, r)
        return (tuple([pool[at] for at in row]) for row in rows)

    return select


for native in itertools.permutations, itertools.combinations, itertools.combinations_with_replacement:
    STAND_INS[native] = selections(native)


@stands_in_for(object.__ne__)
def not_equal(left, right):
    result = attempt(left, "__eq__", right)
    return result if result is NotImplemented else not result


STAND_INS[object.__eq__] = lambda left, right: True if left is right else NotImplemented
STAND_INS[object.__str__] = lambda instance: repr(instance)
STAND_INS[object.__format__] = lambda this, spec: (
    str(this) if spec == "" else fail_natively(object.__format__, this, spec)
)
for name in "__lt__", "__le__", "__gt__", "__ge__":
    STAND_INS[getattr(object, name)] = lambda left, right: NotImplemented


def sequence_comparison(base, name):
    decide = getattr(operator, name)

    def compare_items(left, right):
        if not isinstance(right, base):
            return NotImplemented
        lengths = base.__len__(left), base.__len__(right)
        if name in ("__eq__", "__ne__") and lengths[0] != lengths[1]:
            return name == "__ne__"
        for first, second in zip(base.__iter__(left), base.__iter__(right)):
            if not same(first, second):
                return name == "__ne__" if name in ("__eq__", "__ne__") else decide(first, second)
        return decide(*lengths)

    return compare_items


for base in list, tuple:
    for name in "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__":
        STAND_INS[getattr(base, name)] = sequence_comparison(base, name)
    STAND_INS[base.__contains__] = lambda items, wanted, /: search(stored(items), wanted)
    STAND_INS[base.count] = lambda items, wanted, /: len([item for item in stored(items) if same(item, wanted)])


def stored(items):
    """The items of a list or tuple, whatever its class overrides."""
    return items if type(items) in (list, tuple) else [*(list if isinstance(items, list) else tuple).__iter__(items)]


@stands_in_for(list.index, tuple.index)
def index(items, wanted, start=0, stop=sys.maxsize, /):
    if (position := find(stored(items), wanted, slice(start, stop))) is None:
        if isinstance(items, list) and sys.version_info < (3, 14):
            raise ValueError(f"{wanted!r} is not in list")
        fail_natively([].index if isinstance(items, list) else ().index, None)
    return position


def find(items, wanted, bounds):
    for position in range(len(items))[bounds]:
        if position < len(items) and same(items[position], wanted):
            return position
    return None


@stands_in_for(list.remove)
def remove(items, wanted, /):
    if (position := find(stored(items), wanted, slice(None))) is None:
        fail_natively([].remove, None)
    list.__delitem__(items, slice(position, position + 1))


def pairs_of(source, store):
    if type(source) in (dict, OrderedDict):
        return source.items()
    if store is dict.__setitem__ and lookup(type(source), "__iter__") is dict.__iter__:
        return dict.items(source)
    return [(key, source[key]) for key in source.keys()] if hasattr(source, "keys") else source


def updater(store):
    def update(target, source=(), /, **named):
        for pair in pairs_of(source, store):
            if len(pair := tuple(pair)) != 2:
                raise ValueError(f"dictionary update sequence element has length {len(pair)}; 2 is required")
            store(target, *pair)
        for key, value in named.items():
            store(target, key, value)

    return update


stands_in_for(dict.update, dict.__init__)(updater(dict.__setitem__))
stands_in_for(OrderedDict.update, OrderedDict.__init__)(updater(operator.setitem))


@stands_in_for(dict.__getitem__)
def item_or_missing(mapping, key):
    if (value := dict.get(mapping, key, MISSING)) is not MISSING:
        return value
    if (missing := special(mapping, "__missing__")) is MISSING:
        raise KeyError(key)
    return missing(key)


@stands_in_for(dict.__eq__)
def equal_dicts(left, right):
    if not isinstance(right, dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return False
    return all_(dict.__contains__(right, key) and same(value, dict.get(right, key)) for key, value in dict.items(left))


STAND_INS[dict.__ne__] = lambda left, right: not equal_dicts(left, right) if isinstance(right, dict) else NotImplemented


@stands_in_for(vars(dict)["fromkeys"], vars(OrderedDict)["fromkeys"])
def from_keys(cls, iterable, value=None):
    mapping = cls()
    for key in iterable:
        mapping[key] = value
    return mapping


@stands_in_for(defaultdict.__init__)
def start_defaultdict(mapping, factory=None, /, *args, **named):
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    defaultdict.default_factory.__set__(mapping, factory)
    dict.update(mapping, *args, **named)


@stands_in_for(defaultdict.__missing__)
def fill_default(mapping, key):
    if mapping.default_factory is None:
        raise KeyError(key)
    mapping[key] = value = mapping.default_factory()
    return value


@stands_in_for(collections._count_elements)
def count_elements(mapping, items):
    for item in items:
        mapping[item] = mapping.get(item, 0) + 1


def property_writer(native, field):
    def write(self, /, *args):
        function = field.__get__(self)
        fail_natively(native, self, *args) if function is None else function(*args)

    return write


STAND_INS[property.__set__] = property_writer(property.__set__, property.fset)
STAND_INS[property.__delete__] = property_writer(property.__delete__, property.fdel)
STAND_INS[types.SimpleNamespace.__init__] = lambda namespace, /, **named: namespace.__dict__.update(named)
STAND_INS[BaseException.__str__] = lambda error: str(error.args[0] if len(error.args) == 1 else error.args or "")
