/** A process learns of a raised fence from the answer to its own call. */
import { afterEach, expect, onTestFinished, test } from 'vitest'
import { cleanUp, until } from '../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../harness/stores.js'
import { openMemory } from '../../src/index.js'
import { storeOn } from '../../src/stores/kit/durable-store.js'
import { createIdentity } from '../../src/stores/kit/state.js'
import { latch } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { opened, row } from '../support/stores.js'

afterEach(cleanUp)

/** The fences of a write, a write that loses and a read. An answer that was slow has none, so it is asked for again. */
async function fencesOf(store) {
  let fences = []
  await until('each answer has a fence', async () => {
    const written = row(crypto.randomUUID())
    const answers = [await store.insert(written), await store.insert(written), await store.get(written)]
    fences = answers.map(({ fence }) => fence)
    return !fences.includes(undefined)
  })
  return fences
}

async function movesForOthers(one, other) {
  const before = await fencesOf(one)
  await other.insert(row('note'))
  expect((await other.insert(row('note', { raisesFence: true, revision: 7 }))).written).toBe(false)
  expect(new Set([...before, ...(await fencesOf(one))]).size).toBe(1)

  const raised = await Promise.all(['a', 'b', 'c'].map((key) => other.insert(row(key, { raisesFence: true }))))
  expect(raised.map(({ written }) => written)).toEqual([true, true, true])
  // Enough keys to reach several partitions.
  for (let round = 0; round < 8; round++) expect(await fencesOf(one)).not.toContain(before[0])
}

test('memory: only a write that raises the fence moves it', () => {
  const store = openMemory()
  return movesForOthers(store, store)
})

for (const kind of ALL_STORE_KINDS) {
  test.skipIf(!isInstalled(kind))(
    `${kind}: only a write that raises the fence moves it, and for every process`,
    { ...quickOn(['sqlite'], kind), timeout: 120_000 },
    async () => {
      const { url } = await startStore(kind)
      await movesForOthers(await opened(url), await opened(url))
    },
  )
}

test('a write that was checked before the fence moved, and lands after it, does not report the old fence', async () => {
  const [rows, checked, mayLand] = [openMemory(), latch(), latch()]
  const driver = {
    ...rows,
    lanes: 1,
    async commit({ conditions, calls }) {
      for (const { id, least, most } of conditions) {
        const revision = (await rows.get(id)).row?.revision
        if (!(revision >= least && revision <= most)) return 'refused'
      }
      if (calls[0]?.id.key === 'held') {
        checked.open()
        await mayLand
      }
      const answers = []
      for (const { id, write, expected } of calls)
        answers.push(write ? await rows.swap(write, expected) : { written: false, ...(await rows.get(id)) })
      return { now: Date.now(), answers }
    },
  }
  await createIdentity(driver)
  const [one, other] = [await storeOn(driver), await storeOn(driver)]
  onTestFinished(() => Promise.all([one.close(), other.close()]))
  const held = one.insert(row('held'))
  await checked
  await other.insert(row('note', { raisesFence: true }))
  mayLand.open()
  expect(await held).toEqual({ written: true, now: expect.any(Number), fence: undefined })
})
