import { expect, test } from 'vitest'
import { Sweeper } from '../../src/engine/background/sweeper.js'

test("a walk through a long backlog takes a fifth of the store's time, and a short one never waits", async () => {
  const time = { now: 0, listing: 0 }
  function after(ms, call, isBackground) {
    if (!isBackground) {
      time.now += ms
      call()
    }
    return () => {}
  }
  async function list({ due, after = '0' }) {
    time.now += 100
    time.listing += 100
    return { now: 0, rows: [], next: due === 'long' && Number(after) < 10 ? `${Number(after) + 1}` : undefined }
  }
  const runtime = { now: () => time.now, after }
  const sweeper = new Sweeper({ settings: { sweepIntervalMs: 1000 }, runtime, records: { list } })
  await sweeper.due(['short']).next()
  expect(time).toEqual({ now: 100, listing: 100 })
  await sweeper.due(['long']).next()
  expect(time).toEqual({ now: 5200, listing: 1200 })
})
