/** What a caller is told when its transaction's commit fails. A 503 says that the commit can never land. */

import { setTimeout as sleep } from 'node:timers/promises'
import { describe, expect, test } from 'vitest'
import { systemRuntime } from '../../src/engine/runtime.js'
import { openMemory } from '../../src/index.js'
import { guarded } from '../support/guarded.js'
import { withTransactions } from '../support/transactions.js'

const LEASE_MS = 100

const WAYS = {
  'a route': { options: { transaction: true }, write: ({ transaction }, effect) => transaction(effect) },
  'a step': {
    options: { resumable: true },
    write: ({ step }, effect) => step('write', ({ transaction }) => transaction(effect), { transaction: true }),
  },
}

describe.each(Object.entries(WAYS))('the transaction of %s', (_name, { options, write }) => {
  function service(aroundCommit, status) {
    const ledger = { rows: 0 }
    const store = withTransactions(openMemory(), aroundCommit)
    const { send } = guarded({ ...options, store, lease: LEASE_MS }, async (operation) => {
      // The handler takes no notice of a failure, so that its own answer is there to be passed on.
      await Promise.resolve(write(operation, () => ledger.rows++)).catch(() => {})
      return new Response('its own answer', { status })
    })
    return { send, ledger }
  }

  test('is fenced when its commit is still on its way past the lease', async () => {
    let landLate
    const { send, ledger } = service(async (land) => {
      landLate = land
      await sleep(LEASE_MS + 20)
      throw new Error('The commit timed out')
    }, 201)
    const { status } = await send('k')
    await landLate().catch(() => {})
    expect({ status, rows: ledger.rows }).toEqual({ status: 503, rows: 0 })
  })

  test('is passed on when its commit landed, and was reported lost past the lease', async () => {
    const { send, ledger } = service(async (land) => {
      await land()
      await sleep(LEASE_MS + 20)
      throw new Error('The commit timed out')
    }, 201)
    expect({ status: (await send('k')).status, rows: ledger.rows }).toEqual({ status: 201, rows: 1 })
  })

  test('takes its decline with it when it is rolled back', async () => {
    const { send, ledger } = service(() => Promise.reject(new Error('The commit failed')), 402)
    expect({ status: (await send('k')).status, rows: ledger.rows }).toEqual({ status: 503, rows: 0 })
  })
})

test("time that was spent waiting for the store before a claim comes off the claim's deadline", async () => {
  let now = 0
  const deadlines = []
  function after(ms, call, isBackground) {
    deadlines.push(ms)
    return systemRuntime.after(ms, call, isBackground)
  }
  const { guard } = guarded({ runtime: { ...systemRuntime, now: () => now, after } })
  const header = (name) => (name === 'idempotency-key' ? 'k' : undefined)
  async function beforeClaim() {
    now += 3000
    deadlines.length = 0
  }
  const request = { method: 'POST', url: '/pay', header, body: () => Buffer.from('{}'), beforeClaim }
  await (await guard.route({}).begin(request, { tenant: 'shop' }, 'POST /pay')).cancel()
  expect(deadlines).toContain(1000)
})
