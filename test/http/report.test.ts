import { describe, expect, test, vi } from 'vitest'
import { createParts } from '../../src/engine/parts.js'
import { reportedRoute } from '../../src/http/report/reporter.js'
import { openMemory } from '../../src/index.js'
import { eraseFromReport } from '../../src/ops/keys/report.js'
import { guarded } from '../support/guarded.js'

const DAY = 86_400_000
const word = (number) => [...`${number}`].map((digit) => 'abcdefghij'[digit]).join('')

describe('the report', () => {
  test('sums what several guards saw, and adds nothing twice when a write is not acknowledged', async () => {
    const real = openMemory()
    let losses = 1
    const lossy = async (row) => {
      const result = await real.insert(row)
      if (row.tenant.endsWith('report') && losses-- > 0) throw new Error('lost')
      return result
    }
    const one = guarded({ mode: 'observe', store: { ...real, insert: lossy } })
    const other = guarded({ mode: 'optional', store: real })
    await one.send(undefined)
    await one.send('k')
    await one.send('k')
    await vi.waitFor(() => expect(losses).toBe(0), 5000)
    await one.send('k', '{"amount":5}')
    await other.send(undefined)
    await other.send('k', '{"amount":6}')
    await other.send('a, b', '{}', { tenant: 'bank' }, '/orders/42/pay?token=secret')
    await Promise.all([one.guard.close(), other.guard.close()])

    const report = await one.keys.report()
    expect(report).toMatchObject({
      isWhole: true,
      totals: { requests: 7, noKey: 2, badKey: 1, reusedKey: 2, ranTwice: 1, refused: 2 },
      rows: [
        { tenant: 'shop', route: 'POST /pay', requests: 6, noKey: 2, reusedKey: 2, ranTwice: 1, refused: 1 },
        { tenant: 'bank', route: 'POST /orders/:id/pay', requests: 1, badKey: 1, refused: 1 },
      ],
      keys: [
        { key: 'k', finding: 'reusedKey', times: 4 },
        { key: 'k', finding: 'ranTwice', times: 2 },
      ],
    })
    expect(JSON.stringify(report)).not.toMatch(/secret|a, b|amount/)
  })

  test('shows that a fault has stopped, by its last time and by a shorter window', async () => {
    const first = guarded({ mode: 'observe' })
    await first.send(undefined)
    await first.guard.close()
    first.clock.ahead = 2 * DAY
    const later = guarded({ mode: 'observe', store: first.store })
    await later.send('k')
    await later.guard.close()

    const { lastSeen, noKey } = (await first.keys.report()).rows[0]
    expect({
      noKey,
      daysSince: Math.round((Date.parse(lastSeen.requests) - Date.parse(lastSeen.noKey)) / DAY),
      today: (await first.keys.report({ days: 1 })).totals,
      stranger: (await first.keys.report({ tenant: 'stranger' })).rows,
    }).toMatchObject({ noKey: 1, daysSince: 2, today: { requests: 1, noKey: 0 }, stranger: [] })
    await expect(first.keys.report({ days: 31 })).rejects.toThrow('from 1 to 30')
  })

  test('stays small under made-up tenants and paths, with true totals and the worst caller listed', async () => {
    const { guard, store, keys } = guarded({ mode: 'observe' })
    const route = guard.route({})
    const send = (tenant, url) => route.begin({ method: 'POST', url, header() {} }, { tenant }, 'POST *')
    for (let count = 0; count < 10_000; count++) {
      await send(`made-up-${count}`, '/pay')
      if (count % 10 === 0) await Promise.all([send('real', '/pay'), send('scanner', `/${word(count)}`)])
    }
    await guard.close()

    const { rows, totals, isWhole } = await keys.report()
    const notes = (await store.list({ limit: 1000 })).rows
    expect({
      isWhole,
      noKey: totals.noKey,
      real: rows.find(({ tenant }) => tenant === 'real').noKey,
      notes: notes.length,
    }).toEqual({ isWhole: false, noKey: 12_000, real: 1000, notes: 16 })
    expect(rows.length).toBeLessThanOrEqual(16 * 250 + 1)
    expect(rows.filter(({ tenant }) => tenant === 'scanner').length).toBeLessThanOrEqual(51)
  })

  test('counts nothing in enforce mode but the refusals of known tenants', async () => {
    const { send, guard, keys } = guarded()
    await Promise.all([send('k'), send(undefined), send('k', '{}', { tenant: '' })])
    await guard.close()
    expect((await keys.report()).totals).toMatchObject({ requests: 0, noKey: 1, noTenant: 0, refused: 1 })
  })

  test('forgets the name and the keys of an erased tenant', async () => {
    const { send, guard, keys, store } = guarded({ mode: 'observe' })
    await send('order-7')
    await send('order-7')
    await guard.close()
    await eraseFromReport(createParts({ store }).records, 'shop')
    const report = await keys.report()
    expect(report.totals.ranTwice).toBe(1)
    expect(JSON.stringify(report)).not.toMatch(/shop|order-7/)
  })

  test.each([
    ['/v1/payment_intents/pi_3MtwBwLkdIwHu7ix/confirm', '/v1/payment_intents/:id/confirm'],
    ['/orders/3f2504e0-4f89-11d3-9a0c-0305e82c3301//createRefund/', '/orders/:id/createRefund'],
    ['/users/ana@example.com/hooks/xKqPzLmWvRtYbNcD;jsessionid=1?a=b', '/users/:id/hooks/:id'],
    ['/a/b/c/d/e/f/g/h/i', '/a/b/c/d/e/f/g/h/…'],
  ])('names the route of %s', (url, path) => {
    expect(reportedRoute('POST *', url)).toBe(`POST ${path}`)
  })
})
