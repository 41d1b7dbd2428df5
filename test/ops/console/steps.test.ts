import { randomUUID } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { startStore } from '../../../harness/stores.js'
import { createKeys, openMemory, openStore } from '../../../src/index.js'
import { createMetrics, startAdmin } from '../../../src/ops/console/index.js'
import { StepLabels } from '../../../src/ops/console/summary.js'
import { checkout, payOuts } from '../../support/checkout.js'
import { post, silent } from '../../support/http.js'
import { onceWith } from '../../support/once.js'

const token = 'a-token-for-these-tests'
const authorization = `Bearer ${token}`

async function newStore() {
  const store = await openStore((await startStore('sqlite')).url)
  onTestFinished(() => store.close())
  return store
}

describe('a verdict on a step, by the admin API', () => {
  let store
  let admin
  beforeAll(async () => {
    store = await openStore((await startStore('sqlite')).url)
    admin = await startAdmin({ store, token, port: 0, logger: silent })
  })
  afterAll(() => admin.close().then(() => store.close()))
  const get = async (path) => (await fetch(`${admin.url}/api/${path}`, { headers: { authorization } })).json()
  const resolve = (key, verdict) => {
    const body = { tenant: 'shop', key, by: 'ana', reason: 'r', outcome: 'executed', step: 'charge', ...verdict }
    return post(`${admin.url}/api/resolve`, undefined, JSON.stringify(body), { authorization })
  }

  test('pauses the key, and the retry goes on with the value', async () => {
    const { buy, idsOf } = checkout({ store })
    await buy('k', 'charge')
    const value = '\ufeff{"id":"9007199254740993","fee":1.50,"rate":25E-4,"top":1e21,"none":-0.0}'
    expect((await resolve('k', { value })).json).toMatchObject({ state: 'paused', resumedBy: 'retry' })
    expect((await get('keys?state=paused')).keys).toMatchObject([{ key: 'k', cause: 'verdict' }])
    expect((await get('key?tenant=shop&key=k')).history).toMatchObject([
      { type: 'unknown', step: 'charge' },
      { type: 'verdict', step: 'charge', by: 'ana' },
      { type: 'paused' },
    ])
    expect({ answer: (await buy('k')).json, charges: idsOf('charge').length }).toEqual({
      answer: { charge: '9007199254740993', fee: 'number' },
      charges: 1,
    })
  })

  test.each([
    [{ value: '1', step: undefined }, 409, 'give "step": "charge"'],
    [{ outcome: 'not-executed', force: true, step: null }, 409, 'give "step": "charge"'],
    [{ value: '1', attemptId: 'an-earlier-one' }, 409, 'another attempt'],
    [{}, 400, 'Give either "value"'],
    [{ value: '1', response: { status: 200, body: '1' } }, 400, 'Give either "value"'],
    [{ value: { id: 1 } }, 400, 'write it as JSON text'],
    [{ value: '\ufeff \n' }, 400, 'blank'],
    [{ value: '{"id":' }, 400, 'not valid JSON'],
    [{ value: 'ch_1' }, 400, 'double quotes'],
    [{ value: '{"id":9007199254740993}' }, 400, 'would read the number 9007199254740993 as 9007199254740992'],
    [{ response: { status: 200, body: '[0.12345678901234567890]' } }, 400, 'would read the number'],
    [{ value: '1e999' }, 400, 'as Infinity'],
    [{ value: '{"$unavez":"BigInt","content":"1"}' }, 400, 'tag that cannot be read'],
    [{ value: '{"$unavez":"bigint","content":"1.5"}' }, 400, 'tag that cannot be read'],
  ])('is refused as %j', async (verdict, status, advice) => {
    const { buy, info } = checkout({ store })
    const key = randomUUID()
    await buy(key, 'charge')
    expect(await resolve(key, verdict)).toMatchObject({
      status,
      json: { message: expect.stringContaining(advice) },
    })
    expect((await info(key)).stepInDoubt).toBe('charge')
  })
})

describe('the metrics', () => {
  test('show paused keys, steps, the one in doubt and changed code, from one count', async () => {
    const store = await newStore()
    const { buy, guard, trouble } = checkout({ store })
    const failing = payOuts({ store })
    const waiting = payOuts({ store, name: 'patient' }, { backoff: '1h' })
    const admin = await startAdmin({ store, token, port: 0, watch: [guard], logger: silent })
    onTestFinished(() => admin.close())
    const scrape = async () => (await (await fetch(`${admin.url}/metrics`)).text()).split('\n')
    expect(await scrape()).toEqual(
      expect.arrayContaining([
        ...['steps', 'value', 'service'].map((source) => `unavez_faults_total{source="${source}"} 0`),
        'unavez_paused_keys{resumed_by="retry"} 0',
      ]),
    )

    await buy('doubted', 'charge')
    await buy('changed', 'between')
    trouble.chargeStep = 'renamed'
    await buy('changed')
    await Promise.all([failing.pay('stuck'), waiting.pay('later')])
    expect(await scrape()).toEqual(
      expect.arrayContaining([
        'unavez_unknown_keys 2',
        'unavez_paused_keys{resumed_by="retry"} 1',
        'unavez_paused_keys{resumed_by="background"} 1',
        'unavez_resume_delay_seconds 0',
        'unavez_held_keys{state="paused",cause="steps-changed"} 1',
        'unavez_held_keys{state="unknown",cause="keeps-failing"} 1',
        'unavez_steps_in_doubt{route="POST /checkout",step="charge"} 1',
        'unavez_steps_total{route="POST /checkout",step="order",outcome="executed"} 2',
        'unavez_steps_total{route="POST /checkout",step="charge",outcome="unknown"} 1',
        'unavez_outcomes_total{route="POST /checkout",outcome="paused"} 2',
        'unavez_faults_total{source="steps"} 1',
        'unavez_store_call_seconds_count{call="list"} 2',
      ]),
    )

    await failing.keys.resolve(
      { tenant: 'shop', key: 'doubted' },
      { outcome: 'executed', value: 1 },
      { by: 'ana', reason: 'r' },
    )
    expect((await scrape()).filter((line) => line.startsWith('unavez_steps_in_doubt'))).toEqual([])
  })

  test('show how long keys have waited, and NaN while the store is down', async () => {
    const clock = { now: Date.now() }
    const memory = openMemory({ now: () => clock.now })
    const store = { ...memory }
    await checkout({ store }).buy('abandoned', 'between')
    clock.now += 60_000
    const { pay, once } = payOuts({ store }, { backoff: '10s' })
    await pay('orphaned')
    await once.close()
    clock.now += 600_000
    const registry = createMetrics({ watch: [], keys: createKeys({ store, logger: silent }) })
    expect((await registry.metrics()).split('\n')).toEqual(
      expect.arrayContaining([
        'unavez_oldest_paused_key_age_seconds{resumed_by="retry"} 660',
        'unavez_oldest_paused_key_age_seconds{resumed_by="background"} 600',
        'unavez_resume_delay_seconds 590',
      ]),
    )
    store.list = () => Promise.reject(new Error('down'))
    expect(await registry.metrics()).toMatch(/unavez_paused_keys{resumed_by="retry"} NaN/i)
  })

  test('keep few series for steps whose names are generated', async () => {
    const { once, keys } = onceWith({ resumable: true })
    const registry = createMetrics({ watch: [once], keys })
    const letters = (number) => [...`${number}`].map((digit) => 'abcdefghij'[digit]).join('')
    for (let run = 0; run < 100; run++) {
      await once(`key-${run}`, {}, async ({ step }) => {
        await step(`transfer-${run}`, () => {})
        await step(`notify-${letters(run)}`, () => {})
      })
    }
    const series = (await registry.metrics()).split('\n').filter((line) => line.startsWith('unavez_steps_total'))
    expect(series).toHaveLength(51)
    expect(series).toContain('unavez_steps_total{route="once",step="transfer-*",outcome="executed"} 100')
    expect(series).toContain('unavez_steps_total{route="once",step="(other)",outcome="executed"} 51')
  })

  test.each([
    ['book', 'book'],
    ['envío final', 'envío final'],
    ['transfer17', 'transfer*'],
    ['pay-550e8400-abcd-41d4-a716-446655440000-fee', 'pay-*-fee'],
    ['charge:cus_Nff8FeU', 'charge:cus_*'],
    ['pay-acme-corp', 'pay-*'],
    ['refund k', 'refund *'],
  ])('label the step %s as %s', (step, label) => {
    expect(new StepLabels().labelOf('route', step, { tenant: 'acme-corp', key: 'k' })).toBe(label)
  })
})
