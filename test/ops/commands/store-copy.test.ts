import { randomUUID } from 'node:crypto'
import { statSync } from 'node:fs'
import { join } from 'node:path'
import Database from 'better-sqlite3'
import { afterAll, describe, expect, test } from 'vitest'
import { cleanUp, scratchFolder, until } from '../../../harness/processes.js'
import { releasedVersion } from '../../../harness/released.js'
import { ALL_STORE_KINDS, isInstalled, startServers, startStore } from '../../../harness/stores.js'
import { createKeys, createOnce, openStore } from '../../../src/index.js'
import { copyStore } from '../../../src/stores/kit/copy.js'
import { sqliteFileIn } from '../../../src/stores/open.js'
import { backUpSqlite } from '../../../src/stores/sqlite/backup.js'
import { post, silent, startGateway, startUpstream, unavez } from '../../support/http.js'
import { LONG } from '../../support/long.js'
import { acceptLoss, opened, row } from '../../support/stores.js'

afterAll(cleanUp)

const secrets = [Buffer.alloc(32, 7).toString('base64')]
const LARGE = 'x'.repeat(700_000)
const copy = (from, to, ...flags) => unavez(['store', 'copy', from, to, ...flags])
const move = (from, to, ...flags) => unavez(['store', 'pause', '--store', from]).then(() => copy(from, to, ...flags))

/** Runs `use` as a service does, and stops. */
async function asService(url, use) {
  const store = await openStore(url, { logger: silent, create: false })
  const runOnce = createOnce({ store, tenant: 'shop', secrets, logger: silent })
  try {
    return await use(runOnce, store)
  } finally {
    await runOnce.close()
    await store.close()
  }
}

const outcomeOf = (call) => call.catch((error) => error.code)
const pay = (url, key) => asService(url, (runOnce) => outcomeOf(runOnce(key, {}, () => 'ran')))
const everyKey = async (store) =>
  (await createKeys({ store, logger: silent }).list({ limit: 1000 })).keys.toSorted((a, b) => (a.key < b.key ? -1 : 1))

async function keysGoWholeThrough(kinds) {
  const urls = [(await startStore('sqlite')).url]
  const before = await asService(urls[0], async (runOnce, store) => {
    await Promise.all(
      Array.from({ length: 60 }, (_, n) => runOnce(randomUUID(), {}, () => n, { labels: { order: n } })),
    )
    await runOnce('large', {}, () => LARGE)
    await outcomeOf(runOnce('unknown', {}, () => Promise.reject(new Error('No answer'))))
    await outcomeOf(
      runOnce.define('pay-out', async (_input, { step }) => Promise.reject(await step('one', () => 1)), {
        backoff: '1h',
      })('paused', {}),
    )
    await store.insert(row('damaged', { tenant: 'shop' }))
    return { id: store.id, keys: await everyKey(store) }
  })
  for (const kind of [...kinds.filter(isInstalled), 'sqlite']) {
    urls.push((await startServers(kind)).url)
    expect(await move(urls.at(-2), urls.at(-1)), kind).toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/verified 64 keys/),
    })
    await asService(urls.at(-1), async (_runOnce, store) => {
      const keys = createKeys({ store, logger: silent })
      expect({
        labelled: (await keys.list({ labels: { order: '7' } })).keys.length,
        counted: (await store.countTallies([])).reduce((sum, { count }) => sum + count, 0),
      }).toEqual({ labelled: 1, counted: 2 })
    })
  }
  await asService(urls.at(-1), async (runOnce, store) => {
    expect({ id: store.id, keys: await everyKey(store) }).toEqual(before)
    const again = (key) => outcomeOf(runOnce(key, {}, () => 'ran'))
    expect({ large: (await again('large')) === LARGE, unknown: await again('unknown') }).toEqual({
      large: true,
      unknown: 'IDEMPOTENCY_CONFLICT',
    })
    expect(await again('damaged')).not.toBe('ran')
  })
  expect(await pay(urls[0], 'new')).toBe('IDEMPOTENCY_STORE_UNAVAILABLE')
  expect(await unavez(['store', 'status', '--store', urls[0]])).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/moved to another store/),
  })
}

test('keys go whole to another file, and only that one serves', () => keysGoWholeThrough([]))

test('keys go whole through every kind of store, and only the last one serves', { ...LONG, timeout: 240_000 }, () =>
  keysGoWholeThrough(ALL_STORE_KINDS.slice(1)),
)

describe.concurrent('between two files', () => {
  const twoFiles = async () => [(await startStore('sqlite')).url, (await startServers('sqlite')).url]

  test('a store in use serves on, its copy does not, and a second run takes what has changed', async () => {
    const [from, to] = await twoFiles()
    await asService(from, async (runOnce, store) => {
      await runOnce('early', {}, () => 'paid early')
      await store.insert(row('purged', { open: true }))
      await store.insert(row('long open', { open: true, lifetime: 0 }))
      expect(await copy(from, to)).toMatchObject({ code: 1, stdout: expect.stringMatching(/not paused/) })
      expect({ old: await runOnce('late', {}, () => 'paid late'), copy: await pay(to, 'late') }).toEqual({
        old: 'paid late',
        copy: 'IDEMPOTENCY_STORE_UNAVAILABLE',
      })
      await store.swap(row('purged', { lifetime: 0 }), 1)
      await store.purge(10)
    })
    const { code, stdout } = await move(from, to, '--json')
    expect({ code, ...JSON.parse(stdout) }).toMatchObject({ code: 0, keys: 3, written: 1, isMoved: true })
    expect([await pay(to, 'early'), await pay(to, 'late')]).toEqual(['paid early', 'paid late'])
    const open = await asService(to, (_runOnce, store) => store.list({ open: true, limit: 9 }))
    expect(open.rows.map(({ key }) => key)).toEqual(['long open'])
  })

  test('a store that is resumed during its copy serves on, and a process that waited on the copy serves once it is final', async () => {
    const [from, to] = await twoFiles()
    const [source, target] = [
      await openStore(from, { logger: silent }),
      await openStore(to, { create: true, logger: silent }),
    ]
    await source.pause()
    const quiet = await source.retire()
    const changeState = quiet.changeState.bind(quiet)
    quiet.changeState = async (changes) => {
      await source.resume()
      await source.insert(row('meanwhile'))
      return changeState(changes)
    }
    expect(await copyStore({ retire: () => quiet }, target, () => {})).toMatchObject({ isMoved: false })
    const waiting = await openStore(to, { logger: silent })
    await move(from, to)
    expect((await until('it serves', () => waiting.get(row('meanwhile')), 10_000)).row).toBeDefined()
    await Promise.all([source, target, waiting].map((store) => store.close()))
  })

  test("a file that has the application's tables too is paused, and its keys move out", async () => {
    const [from, to] = await twoFiles()
    await asService(from, (runOnce) => runOnce('k', {}, () => 'paid'))
    new Database(sqliteFileIn(from)).exec('create table orders (id)').close()
    expect({ code: (await move(from, to)).code, retry: await pay(to, 'k') }).toEqual({ code: 0, retry: 'paid' })
  })

  test('keys can be moved back, but not twice, onto themselves, or into a store that has its own', LONG, async () => {
    const [[from, to], [used, third]] = [await twoFiles(), await twoFiles()]
    await Promise.all([pay(from, 'first'), pay(used, 'theirs')])
    const refusal = async (...urls) => (await copy(...urls)).stderr
    expect(await refusal(from, from)).toMatch(/TO is the same store/)
    expect(await refusal(from, used)).toMatch(/TO has been used already/)
    expect((await move(from, to)).code).toBe(0)
    const erased = await unavez(['keys', 'erase', 'first', '--tenant', 'shop', '--reason', 'asked', '--store', from])
    expect(erased).toMatchObject({ code: 1, stderr: expect.stringMatching(/moved to another store/) })
    expect(await refusal(from, third)).toMatch(/FROM is not the store that has/)
    await asService(to, (runOnce) => runOnce('second', {}, () => 'paid there'))
    expect((await move(to, from)).code).toBe(0)
    expect({ back: await pay(from, 'second'), there: await pay(to, 'third'), used: await pay(used, 'more') }).toEqual({
      back: 'paid there',
      there: 'IDEMPOTENCY_STORE_UNAVAILABLE',
      used: 'ran',
    })
  })
})

test('a rehearsal while the only process is frozen is not final', async () => {
  const [{ url: from }, { url: to }, upstream] = [
    await startStore('sqlite'),
    await startServers('sqlite'),
    await startUpstream(),
  ]
  const frozen = await startGateway(upstream.url, ['--store', from])
  // It must not be frozen with the file's lock in its hands.
  const db = new Database(sqliteFileIn(from)).exec('begin immediate')
  frozen.process.signal('SIGSTOP')
  db.exec('commit').close()
  const { code } = await copy(from, to)
  frozen.process.signal('SIGCONT')
  expect({ code, old: (await post(frozen.url, 'k')).status, copy: await pay(to, 'k') }).toEqual({
    code: 1,
    old: 201,
    copy: 'IDEMPOTENCY_STORE_UNAVAILABLE',
  })
})

test('a backup of a serving store has every key from before it, and serves only once its loss is accepted', async () => {
  const [{ url }, file] = [await startStore('sqlite'), join(scratchFolder(), 'backup.db')]
  const backUp = () => unavez(['store', 'backup', file, '--store', url])
  await asService(url, async (runOnce) => {
    await runOnce('before', {}, () => LARGE)
    let result
    void backUp().then((ended) => (result = ended))
    while (!result) expect(await runOnce(randomUUID(), {}, () => 'paid')).toBe('paid')
    expect(result).toMatchObject({ code: 0, stderr: '' })
  })
  expect((await backUp()).stderr).toMatch(/exists already/)
  expect({ mode: statSync(file).mode & 0o777, restored: await pay(`sqlite:${file}`, 'new') }).toEqual({
    mode: 0o600,
    restored: 'IDEMPOTENCY_STORE_UNAVAILABLE',
  })

  expect((await (await opened(`sqlite:${file}`)).status()).stopped.detail).toMatch(/it is a backup/)
  await acceptLoss(`sqlite:${file}`)
  expect((await pay(`sqlite:${file}`, 'before')) === LARGE).toBe(true)
})

test.each(['clock-leap', 'paused'])(
  'a backup of a store with the stop %s still says that it lacks keys',
  async (cause) => {
    const [{ url }, file] = [await startStore('sqlite'), join(scratchFolder(), 'backup.db')]
    const source = await (await opened(url)).retire()
    await source.changeState((_state, at) => ({ stopped: { cause, detail: 'it lost nothing', at } }))
    await backUpSqlite(sqliteFileIn(url), file)
    expect((await (await opened(`sqlite:${file}`)).status()).stopped.cause).toBe('lost-writes')
  },
)

test('a store of 0.1.0 is backed up as it is, and its keys replay from a copy', async () => {
  const released = await import(`${await releasedVersion()}/dist/index.js`)
  const [{ url }, file] = [await startServers('sqlite'), join(scratchFolder(), 'backup.db')]
  async function payAsReleased(from, value) {
    const store = await released.openStore(from)
    const runOnce = released.createOnce({ store, tenant: 'shop' })
    return runOnce('old', {}, () => value).finally(() => runOnce.close().then(() => store.close()))
  }
  await payAsReleased(url, 'paid')
  await unavez(['store', 'backup', file, '--store', url])
  expect([await payAsReleased(url, 'ran'), await payAsReleased(`sqlite:${file}`, 'ran')]).toEqual(['paid', 'paid'])
  const { url: to } = await startServers('sqlite')
  await move(url, to)
  expect(await pay(to, 'old')).toBe('paid')
})
