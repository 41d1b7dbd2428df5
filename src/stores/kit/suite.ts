import assert from 'node:assert/strict'
import { randomInt, randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import type { KeyId, Row, RowPage, RowQuery, RowWrite, Store } from '../../engine/storage/store.js'

export interface StoreCase {
  readonly name: string
  /** Rejects if the store is at fault. The store need not be empty, but cases must not run at the same time. */
  run(store: Store): Promise<void>
}

const HOUR = 3_600_000

function newRow(changes: Partial<RowWrite> = {}): RowWrite {
  const id = { tenant: randomUUID(), key: randomUUID() }
  const body = Buffer.from(randomUUID())
  return { ...id, revision: randomInt(2 ** 48 - 1), open: true, body, claimedAt: undefined, lifetime: HOUR, ...changes }
}

function rowFor({ tenant, key }: KeyId, changes: Partial<RowWrite> = {}): RowWrite {
  return newRow({ tenant, key, ...changes })
}

function assertHolds(row: Row | undefined, { tenant, key, revision, open, body }: RowWrite): asserts row is Row {
  assert.ok(row, 'the row is missing')
  assert.deepEqual([row.tenant, row.key, row.revision, row.open], [tenant, key, revision, open])
  assert.ok(Buffer.from(body).equals(row.body), 'the body changed')
}

async function listAll(store: Store, query: RowQuery): Promise<RowPage['rows'][number][]> {
  const rows = []
  let { after } = query
  do {
    const page = await store.list({ ...query, after })
    assert.ok(page.rows.length <= query.limit, 'a page is over its limit')
    rows.push(...page.rows)
    after = page.next
  } while (after !== undefined)
  return rows
}

/** On a slow server, one batch of them all would outlast its deadline. */
async function inHundreds<Item, Result>(items: Item[], call: (item: Item) => Promise<Result>): Promise<Result[]> {
  const results: Result[] = []
  for (let at = 0; at < items.length; at += 100)
    results.push(...(await Promise.all(items.slice(at, at + 100).map(call))))
  return results
}

async function ignoresLookups(store: Store, way: 'lookup' | 'anyLookup' = 'lookup'): Promise<boolean> {
  await store.insert(newRow({ open: false }))
  const unused = randomInt(2 ** 31)
  return (await store.list({ [way]: way === 'lookup' ? unused : [unused], limit: 1 })).rows.length > 0
}

async function purgeAll(store: Store): Promise<void> {
  while ((await store.purge(1000)) === 1000);
}

const keysOf = (rows: readonly KeyId[]): string[] => rows.map(({ key }) => key)

const cases: Record<string, StoreCase['run']> = {
  async 'an absent key reads as absent, with the time'(store) {
    const { row, now } = await store.get(newRow())
    assert.equal(row, undefined)
    assert.ok(Number.isInteger(now) && now > 0)
  },

  async 'an insert is dated by the store'(store) {
    const write = newRow()
    const { written, now } = await store.insert(write)
    const { row } = await store.get(write)
    assert.equal(written, true)
    assertHolds(row, write)
    assert.deepEqual([row.claimedAt, row.writtenAt, row.expiresAt], [now, now, now + HOUR])
  },

  async 'a second insert loses, and gets the first'(store) {
    const first = newRow()
    await store.insert(first)
    const result = await store.insert(rowFor(first))
    assert.ok(!result.written)
    assertHolds(result.row, first)
  },

  async 'of 50 inserts at once, one wins and all learn which'(store) {
    const id = newRow()
    const writes = Array.from({ length: 50 }, () => rowFor(id))
    const results = await Promise.all(writes.map((write) => store.insert(write)))
    const [winner, ...others] = writes.filter((_, index) => results[index]?.written)
    assert.ok(winner && others.length === 0)
    for (const result of results) if (!result.written) assertHolds(result.row, winner)
  },

  async 'a swap replaces every field, and keeps a given claim time'(store) {
    const first = newRow()
    const claimedAt = (await store.insert(first)).now - 5000
    const second = rowFor(first, { open: false, claimedAt, lifetime: 2 * HOUR })
    const { written, now } = await store.swap(second, first.revision)
    const { row } = await store.get(first)
    assert.equal(written, true)
    assertHolds(row, second)
    assert.deepEqual([row.claimedAt, row.writtenAt, row.expiresAt], [claimedAt, now, claimedAt + 2 * HOUR])
  },

  async 'a copy of a row keeps its time of writing'(store) {
    const { now } = await store.get(newRow())
    const first = newRow({ claimedAt: now - 9000, writtenAt: now - 7000 })
    await store.insert(first)
    assert.equal((await store.get(first)).row?.writtenAt, now - 7000)
    await store.swap({ ...first, writtenAt: now - 5000 }, first.revision)
    assert.equal((await store.get(first)).row?.writtenAt, now - 5000)
  },

  async 'a stale swap changes nothing, and gets the row'(store) {
    const first = newRow()
    await store.insert(first)
    const result = await store.swap(rowFor(first), first.revision + 1)
    assert.ok(!result.written)
    assertHolds(result.row, first)
    assertHolds((await store.get(first)).row, first)
  },

  async 'a swap never creates a row'(store) {
    const write = newRow()
    const result = await store.swap(write, 1)
    assert.ok(!result.written && result.row === undefined)
    assert.equal((await store.get(write)).row, undefined)
  },

  async 'of 50 swaps at once, one wins'(store) {
    const first = newRow()
    await store.insert(first)
    const results = await Promise.all(Array.from({ length: 50 }, () => store.swap(rowFor(first), first.revision)))
    assert.equal(results.filter(({ written }) => written).length, 1)
  },

  async 'many calls at once each get their own answer'(store) {
    const writes = Array.from({ length: 1200 }, () => newRow({ open: false }))
    assert.ok((await Promise.all(writes.map((write) => store.insert(write)))).every(({ written }) => written))
    await Promise.all(writes.map(async (write) => assertHolds((await store.get(write)).row, write)))
  },

  async 'names match exactly, and no two tenant and key pairs collide'(store) {
    const [base, uuid] = [randomUUID(), randomUUID()]
    const keys = ['a', 'A', 'a ', 'a:b', '{a}', '*', 'a%', "a'--", 'a\\', 'NULL', 'ñ', 'n\u0303', '💸', 'k'.repeat(255)]
    keys.push('á', 'Á', '$a', '$$NOW', '$revision', 'a.b')
    const writes = [
      ...[...keys, uuid, uuid.toUpperCase(), uuid.replaceAll('-', '')].map((key) => rowFor({ tenant: base, key })),
      ...[':a', '"', '\\', ',', '}', ' ', '💸', 'a', 'A', 'á', '.', '$', '\n', '('].map((end) =>
        rowFor({ tenant: base + end, key: 'b' }),
      ),
      rowFor({ tenant: `$${base}`, key: '$b' }, { tally: '$tally' }),
    ]
    for (const write of writes) assert.ok((await store.insert(write)).written, `${write.key} collided`)
    for (const write of writes) {
      assertHolds((await store.get(write)).row, write)
      const next = rowFor(write)
      assert.ok((await store.swap(next, write.revision)).written, `${write.key} was not swapped`)
      const listed = await listAll(store, { tenant: write.tenant, key: write.key, limit: 1000 })
      assert.equal(listed.length, 1)
      assertHolds(listed[0], next)
    }
  },

  async 'a body keeps every byte, at any size'(store) {
    const everyByte = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte))
    for (const body of [everyByte, Buffer.alloc(11 * 1024 * 1024, everyByte)]) {
      const write = newRow({ body, open: false })
      await store.insert(write)
      assertHolds((await store.get(write)).row, write)
    }
  },

  async 'many reads of a large row at once each get it'(store) {
    const write = newRow({ body: Buffer.alloc(1024 * 1024, 7), open: false })
    await store.insert(write)
    for (const result of await Promise.all(Array.from({ length: 20 }, () => store.insert(rowFor(write))))) {
      assert.ok(!result.written)
      assertHolds(result.row, write)
    }
  },

  async 'open rows list oldest first, in pages, and leave the list when closed'(store) {
    const tenant = randomUUID()
    const { now } = await store.get(newRow())
    const writes = Array.from({ length: 12 }, (_, index) => newRow({ tenant, claimedAt: now - 1000 * index }))
    await Promise.all([...writes, newRow({ tenant, open: false })].map((write) => store.insert(write)))
    const [closed, reclaimed, ...rest] = writes.toReversed()
    assert.ok(closed && reclaimed)
    await store.swap(rowFor(closed, { open: false, claimedAt: closed.claimedAt }), closed.revision)
    await store.swap(rowFor(reclaimed, { claimedAt: now + 1 }), reclaimed.revision)
    assert.deepEqual(keysOf(await listAll(store, { open: true, tenant, limit: 5 })), keysOf([...rest, reclaimed]))
  },

  async 'a listing resumes after any row, also among rows of one instant'(store) {
    const tenant = randomUUID()
    const { now } = await store.get(newRow())
    const writes = Array.from({ length: 9 }, () => newRow({ tenant, claimedAt: now }))
    await Promise.all(writes.map((write) => store.insert(write)))
    for (const open of [true, false]) {
      const all = await listAll(store, { open, tenant, limit: 4 })
      assert.deepEqual(keysOf(all).sort(), keysOf(writes).sort())
      const resumed = await listAll(store, { open, tenant, limit: 4, after: all[2]?.cursor })
      assert.deepEqual(keysOf(resumed), keysOf(all.slice(3)))
    }
  },

  async 'a key is found without its tenant'(store) {
    const key = randomUUID()
    const writes = [newRow({ key }), newRow({ key, open: false })]
    await Promise.all([...writes, newRow({ key: `${key}0` })].map((write) => store.insert(write)))
    const tenantsOf = (rows: readonly KeyId[]): string[] => rows.map(({ tenant }) => tenant).sort()
    assert.deepEqual(tenantsOf(await listAll(store, { key, limit: 1000 })), tenantsOf(writes))
  },

  async 'a queue lists its due rows earliest first, in pages'(store) {
    const queue = `${randomUUID()} ${'ñ'.repeat(560)}`
    const dueIn = (inMs: number): RowWrite => newRow({ open: false, due: { queue, inMs } })
    const [late, ...early] = [dueIn(300), ...Array.from({ length: 9 }, () => dueIn(0))]
    const others = [dueIn(HOUR), newRow({ due: { queue: `${queue}2`, inMs: 0 } })]
    await Promise.all([...early, ...others].map((row) => store.insert(row)))
    const { now } = await store.insert(late)
    while ((await store.get(late)).now < now + 300) await sleep(20)
    const listed = await listAll(store, { due: queue, limit: 4 })
    assert.deepEqual(keysOf(listed.slice(0, 9)).sort(), keysOf(early).sort())
    assert.equal(listed.length, 10)
    assertHolds(listed[9], late)
    const resumed = await listAll(store, { due: queue, limit: 4, after: listed[2]?.cursor })
    assert.deepEqual(keysOf(resumed), keysOf(listed.slice(3)))
  },

  async 'a rough time falls due at most half a second sooner, and never later'(store) {
    const queue = randomUUID()
    const row = newRow({ due: { queue, inMs: HOUR } })
    await store.insert(row)
    await store.swap(rowFor(row, { due: { queue, inMs: 0, isRough: true } }), row.revision)
    const [listed] = await listAll(store, { due: queue, limit: 9 })
    assert.ok(listed, 'the row is not due')
    assert.ok(listed.at === undefined || listed.at >= listed.writtenAt - 500, 'the row fell due too soon')
  },

  async 'each write puts its row in one queue or in none, and a write that loses changes neither'(store) {
    const [one, two] = [randomUUID(), randomUUID()]
    let row = newRow({ due: { queue: one, inMs: 0 } })
    await store.insert(row)
    const lengths = async (): Promise<object> => ({
      one: (await listAll(store, { due: one, limit: 9 })).length,
      two: (await listAll(store, { due: two, limit: 9 })).length,
    })
    const rewrite = async (due: RowWrite['due']): Promise<object> => {
      const expected = row.revision
      row = rowFor(row, { due })
      await store.swap(row, expected)
      return lengths()
    }
    await store.swap(rowFor(row, { due: { queue: two, inMs: 0 } }), row.revision + 1)
    assert.deepEqual(await lengths(), { one: 1, two: 0 })
    assert.deepEqual(await rewrite({ queue: one, inMs: 0 }), { one: 1, two: 0 })
    assert.deepEqual(await rewrite({ queue: two, inMs: 0 }), { one: 0, two: 1 })
    assert.deepEqual(await rewrite({ queue: two, inMs: HOUR }), { one: 0, two: 0 })
    assert.deepEqual(await rewrite({ queue: one, inMs: 0 }), { one: 1, two: 0 })
    assert.deepEqual(await rewrite(undefined), { one: 0, two: 0 })
  },

  async 'a purged row leaves its queue'(store) {
    const queue = randomUUID()
    const write = newRow({ open: false, lifetime: 0, due: { queue, inMs: 0 } })
    await store.insert(write)
    await purgeAll(store)
    await store.insert(rowFor(write))
    assert.deepEqual(await listAll(store, { due: queue, limit: 9 }), [])
  },

  async 'tallies, if the store keeps them, follow every write, and outlast expiry'(store) {
    const [tenant, one, two] = [randomUUID(), `${randomUUID()} ñ`, randomUUID()]
    const { now } = await store.get(newRow())
    const times = [now - 30 * HOUR, now - HOUR, now - HOUR - 1]
    const counted = async (name: string): Promise<number[] | undefined> => {
      const parts = (await store.countTallies?.(times))?.filter(({ tally }) => tally === name)
      const numbers = parts?.map(({ count, claimedBy }) => [count, ...claimedBy])
      const sums = numbers && [0, 1, 2, 3].map((at) => numbers.reduce((sum, part) => sum + (part[at] ?? 0), 0))
      return parts && sums && [...sums, Math.max(0, ...parts.map(({ oldestClaim }) => (now - oldestClaim) / HOUR))]
    }
    if (!(await counted(one))) return
    const aged = (hours: number, tally?: string): RowWrite =>
      newRow({ tenant, key: `${hours}`, claimedAt: now - hours * HOUR, lifetime: 99 * HOUR, tally })
    const [oldest, older, plain, newest] = [aged(40, one), aged(3, one), aged(2), aged(1, one)]
    for (const write of [oldest, older, plain, newest]) await store.insert(write)
    // Each is the count, those claimed by each of the times, and the age of the oldest in hours.
    assert.deepEqual(await counted(one), [3, 1, 3, 2, 40])
    assert.deepEqual(keysOf(await listAll(store, { open: true, tenant, limit: 3 })), ['40', '3', '2', '1'])
    assert.deepEqual(keysOf(await listAll(store, { open: true, untallied: true, tenant, limit: 3 })), ['2'])

    await store.swap(aged(40, two), oldest.revision)
    await store.swap(aged(3), older.revision)
    await store.swap({ ...aged(2, two), lifetime: 0 }, plain.revision)
    await store.swap(aged(1, two), newest.revision + 1)
    await purgeAll(store)
    assert.deepEqual(await counted(one), [1, 0, 1, 0, 1])
    assert.deepEqual(await counted(two), [2, 1, 2, 2, 40])
    assert.deepEqual(keysOf(await listAll(store, { open: true, untallied: true, tenant, limit: 3 })), ['3'])
    await store.swap({ ...aged(1), open: false }, newest.revision)
    assert.deepEqual(await counted(one), [0, 0, 0, 0, 0])
    assert.deepEqual(keysOf(await listAll(store, { open: true, tenant, limit: 3 })), ['40', '3', '2'])
  },

  async 'look-ups, if the store keeps them, follow every write and purge'(store) {
    const [tenant, one, two, three] = [randomUUID(), randomInt(2 ** 31), randomInt(2 ** 31), 2 ** 31 - 1]
    const filed = (key: string, lookups?: number[]): RowWrite => newRow({ tenant, key, lookups, open: key < 'c' })
    const under = async (lookup: number): Promise<string> => {
      const rows = await listAll(store, { lookup, limit: 2 })
      return keysOf(rows.filter((row) => row.tenant === tenant))
        .sort()
        .join('')
    }
    const found = async (): Promise<object> => ({
      one: await under(one),
      two: await under(two),
      three: await under(three),
    })
    const [a, b, c, d] = [filed('a', [one]), filed('b', [two, one]), filed('c', [0, three, one]), filed('d')]
    for (const write of [a, b, c, d]) await store.insert(write)
    if (await ignoresLookups(store)) return
    assert.deepEqual(await found(), { one: 'abc', two: 'b', three: 'c' })
    assertHolds((await listAll(store, { lookup: two, limit: 9 }))[0], b)

    await store.insert(filed('a', [two, three]))
    await store.swap(filed('a', [two, three]), a.revision + 1)
    await store.swap(filed('b'), b.revision)
    await store.swap({ ...filed('c', [one, two]), revision: 1 }, c.revision)
    await store.swap(filed('d', [three, two]), d.revision)
    assert.deepEqual(await found(), { one: 'ac', two: 'cd', three: 'd' })

    await store.swap({ ...filed('c', [one, two]), lifetime: 0 }, 1)
    await purgeAll(store)
    await store.insert(filed('c'))
    assert.deepEqual(await found(), { one: 'a', two: 'd', three: 'd' })
  },

  async 'a row may gain look-ups write by write, up to 2,000, and many are asked for at once'(store) {
    if (await ignoresLookups(store)) return
    const [tenant, least] = [randomUUID(), randomInt(2 ** 30, 2 ** 31 - 2000)]
    const numbers = (from: number, to: number): number[] =>
      Array.from({ length: to - from }, (_, at) => least + from + at)
    const under = async (query: Pick<RowQuery, 'lookup' | 'anyLookup'>): Promise<string[]> => {
      const rows = await listAll(store, { ...query, limit: 3 })
      return [...new Set(keysOf(rows.filter((row) => row.tenant === tenant)))].sort()
    }
    let write = newRow({ tenant, key: 'many', open: false })
    await store.insert(write)
    for (const span of ['0 2', '0 3', '1 3', '0 62', '0 63', '0 64', '0 2000', '1 1999', '60 64', '0 1000']) {
      const [from = 0, to = 0] = span.split(' ').map(Number)
      const next = rowFor(write, { open: false, lookups: numbers(from, to) })
      assert.ok((await store.swap(next, write.revision)).written)
      write = next
      assertHolds((await store.get(write)).row, write)
      for (const at of [0, 1, 2, 62, 63, 999, 1999]) {
        const expected = at >= from && at < to ? ['many'] : []
        assert.deepEqual(await under({ lookup: least + at }), expected, `look-up ${at} of a row with ${span}`)
      }
    }

    await store.swap({ ...write, lifetime: 0 }, write.revision)
    await purgeAll(store)
    await store.insert(rowFor(write, { open: false }))
    const keys = [...'abcdefgh']
    for (const [at, key] of keys.entries()) {
      const lookups = at % 2 ? [least + 5 * at] : [randomInt(2 ** 30), least + 20, least + 5 * at + 1]
      await store.insert(newRow({ tenant, key, open: false, lookups }))
    }
    if (await ignoresLookups(store, 'anyLookup')) return
    assert.deepEqual(await under({ anyLookup: numbers(0, 500) }), keys)
    assert.deepEqual(await under({ anyLookup: [least + 35, least + 1, least + 999] }), ['a', 'h'])
  },

  async 'a purge removes expired rows, in steps, and no others'(store) {
    const tenant = randomUUID()
    const { now } = await store.get(newRow())
    const expired = Array.from({ length: 7 }, () => newRow({ tenant, open: false, claimedAt: now - 2 * HOUR }))
    const live = newRow({ tenant, open: false, claimedAt: now - 2 * HOUR, lifetime: 3 * HOUR })
    await Promise.all([...expired, live].map((write) => store.insert(write)))
    for (let purged = 3; purged === 3; ) {
      purged = await store.purge(3)
      assert.ok(purged <= 3, 'a purge went over its limit')
    }
    for (const write of expired) assert.equal((await store.get(write)).row, undefined)
    assert.deepEqual(keysOf(await listAll(store, { tenant, limit: 1000 })), [live.key])
  },

  async 'an open row outlasts its expiry everywhere, and is purged once it is closed'(store) {
    const [tenant, queue, lookup] = [randomUUID(), randomUUID(), randomInt(2 ** 31)]
    const claimedAt = (await store.get(newRow())).now - 2 * HOUR
    const filed = { tenant, claimedAt, due: { queue, inMs: 0 }, lookups: [randomInt(2 ** 31), lookup] }
    const [plain, tallied, reopened] = [newRow(filed), newRow({ ...filed, tally: randomUUID() }), newRow(filed)]
    for (const write of [plain, tallied, { ...reopened, open: false, lifetime: 3 * HOUR }]) await store.insert(write)
    await store.swap(reopened, reopened.revision)
    const writes = [plain, tallied, reopened]
    await purgeAll(store)

    for (const query of [{ tenant }, { open: true, tenant }, { due: queue }, { lookup }]) {
      const listed = (await listAll(store, { ...query, limit: 1000 })).filter((row) => row.tenant === tenant)
      assert.deepEqual(keysOf(listed).sort(), keysOf(writes).sort(), `a listing by ${Object.keys(query)} lost a row`)
    }
    for (const write of writes) {
      assertHolds((await store.get(write)).row, write)
      assert.ok(!(await store.insert(rowFor(write))).written, 'an insert replaced an open row')
      assert.ok((await store.swap(rowFor(write, { open: false, claimedAt }), write.revision)).written)
    }
    await purgeAll(store)
    for (const write of writes) assert.equal((await store.get(write)).row, undefined)
  },

  async 'a purge reaches a closed row behind many open ones that expired before it'(store) {
    const { now } = await store.get(newRow())
    await purgeAll(store)
    const open = Array.from({ length: 1200 }, () => newRow({ claimedAt: now - 9 * HOUR }))
    const closed = newRow({ open: false, claimedAt: now - 2 * HOUR })
    await inHundreds([...open, closed], (write) => store.insert(write))
    while ((await store.purge(1)) === 1);
    assert.equal((await store.get(closed)).row, undefined)
    const closings = await inHundreds(open, (write) =>
      store.swap({ ...write, open: false, lifetime: 0 }, write.revision),
    )
    assert.ok(
      closings.every(({ written }) => written),
      'an open row was purged',
    )
    await purgeAll(store)
  },

  async 'a row keeps an expiry as late as 2^47, and takes an earlier one when it is closed'(store) {
    const claimedAt = (await store.get(newRow())).now - 2 * HOUR
    const write = newRow({ claimedAt, lifetime: 2 ** 47 - claimedAt })
    await store.insert(write)
    assert.equal((await store.get(write)).row?.expiresAt, 2 ** 47)
    await store.swap(rowFor(write, { open: false, claimedAt }), write.revision)
    await purgeAll(store)
    assert.equal((await store.get(write)).row, undefined)
  },
}

/**
 * What every store must do, for any test runner.
 *
 * @example
 * for (const { name, run } of storeSuite) test(name, () => run(myStore))
 */
export const storeSuite: readonly StoreCase[] = Object.entries(cases).map(([name, run]) => ({ name, run }))
