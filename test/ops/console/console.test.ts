import { readFileSync, statSync } from 'node:fs'
import { describe, expect, test } from 'vitest'
import { parse } from 'yaml'
import { ROOT } from '../../../harness/processes.js'
import { failingOnce, TOKEN } from '../../support/failing-once.js'
import { post } from '../../support/http.js'

describe('the admin port', () => {
  test('needs the token, and refuses other sites and host names', async () => {
    const { gateway } = await failingOnce()
    const status = async (headers) =>
      (await post(`${gateway.admin}/api/keys`, undefined, '', headers, { method: 'GET' })).status
    const authorization = `Bearer ${TOKEN}`
    const tries = [
      {},
      { authorization: 'Bearer wrong' },
      { authorization, origin: 'https://evil.test' },
      { authorization, 'sec-fetch-site': 'cross-site' },
      { authorization, host: 'evil.test' },
      { authorization },
    ]
    expect(await Promise.all(tries.map(status))).toEqual([401, 401, 403, 403, 403, 200])
  })

  test('makes a token if it has none, and keeps it out of the log', async () => {
    const { gateway } = await failingOnce({})
    const file = await gateway.process.printed(/"tokenFile":"([^"]+)/)
    const token = readFileSync(file, 'utf8')
    expect([statSync(file).mode & 0o777, gateway.process.output.includes(token)]).toEqual([0o600, false])
    expect(
      (await fetch(`${gateway.admin}/api/summary`, { headers: { authorization: `Bearer ${token}` } })).status,
    ).toBe(200)
  })

  test('names what is wrong with a verdict', async () => {
    const { gateway, pay } = await failingOnce()
    await pay('k', 'A')
    const resolve = (changes) =>
      post(
        `${gateway.admin}/api/resolve`,
        undefined,
        JSON.stringify({ tenant: 'shop', key: 'k', by: 'ana', reason: 'r', outcome: 'not-executed', ...changes }),
        { authorization: `Bearer ${TOKEN}` },
      )
    const answers = await Promise.all([{ reason: '' }, { outcome: 'executed' }, { key: 'other' }, {}].map(resolve))
    expect(answers.map(({ status, code }) => `${status} ${code}`)).toEqual([
      '400 invalid',
      '400 invalid',
      '404 not-found',
      '409 too-early',
    ])
  })

  test('has metrics with no key or tenant, for every name in the example alerts', async () => {
    const { gateway, pay } = await failingOnce()
    await pay('secret-key', 'A')
    await Promise.all([pay('secret-key', 'A'), pay(undefined, 'A'), post(`${gateway.url}/secret-path`)])
    const metrics = await (await fetch(`${gateway.admin}/metrics`)).text()
    expect(metrics.split('\n')).toEqual(
      expect.arrayContaining([
        'unavez_outcomes_total{route="POST /pay",outcome="unknown"} 1',
        'unavez_answers_total{route="POST /pay",answer="IDEMPOTENCY_CONFLICT"} 1',
        'unavez_requests_without_key_total{route="POST /pay"} 1',
        'unavez_requests_without_key_total{route="POST *"} 1',
        'unavez_store_call_seconds_count{call="swap"} 1',
        'unavez_unknown_keys 1',
        'unavez_contradictions_total 0',
      ]),
    )
    expect(metrics).not.toMatch(/secret|shop/)
    const { rules } = parse(readFileSync(`${ROOT}/docs/alerts.yml`, 'utf8')).groups[0]
    for (const name of rules.flatMap(({ expr }) => expr.match(/unavez_\w+/g))) expect(metrics).toContain(name)
  })
})
