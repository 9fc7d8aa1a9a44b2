"""Stand-ins for the iterators of `itertools`."""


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
