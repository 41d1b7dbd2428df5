import { expect } from 'vitest'
import { createOnce } from '../../src/index.js'
import { startAdmin } from '../../src/ops/console/index.js'
import { silent } from '../support/http.js'

const token = 'a-token-for-these-tests'
const secrets = [Buffer.alloc(32, 1).toString('base64')]

/** An encrypted operation stops at a step in doubt, is found and settled through the console's API, and ends by itself. */
export async function settlesAStepAndResumes(store) {
  const effects = []
  const runOnce = createOnce({ store, tenant: 'features', secrets, sweepInterval: 50, logger: silent })
  const admin = await startAdmin({ store, secrets, token, port: 0, logger: silent })
  async function api(path, body?) {
    const headers = { authorization: `Bearer ${token}`, 'content-type': 'application/json' }
    const sent = body && { method: 'POST', body: JSON.stringify(body) }
    return (await fetch(`${admin.url}/api/${path}`, { headers, ...sent })).json()
  }
  const payOut = runOnce.define('pay-out', async (_input, { step }) => {
    await step('hold', () => effects.push('hold') && 'a secret value')
    const charge = await step('charge', () => effects.push('charge') && Promise.reject(new Error('No answer')))
    return step('transfer', () => effects.push('transfer') && `after ${charge}`)
  })
  try {
    await payOut('order-1', {}, { labels: { order: 'A-1042' } }).catch(() => {})
    const id = { tenant: 'features', key: 'order-1' }
    const { row } = await store.get(id)
    expect({
      isReadable: Buffer.from(row.body).includes('a secret value'),
      inDoubt: (await api('summary')).stepsInDoubt,
      found: (await api('keys?exact=order%3DA-1042')).keys,
    }).toMatchObject({
      isReadable: false,
      inDoubt: [{ step: 'charge', count: 1 }],
      found: [{ ...id, stepInDoubt: 'charge' }],
    })

    await api('resolve', { ...id, step: 'charge', outcome: 'executed', value: '"ch_1"', by: 'Ana', reason: 'paid' })
    const stateNow = async () => (await api('key?tenant=features&key=order-1')).state
    await expect.poll(stateNow, { timeout: 30_000 }).toBe('completed')
    expect({ value: await payOut('order-1', {}), effects }).toEqual({
      value: 'after ch_1',
      effects: ['hold', 'charge', 'transfer'],
    })
  } finally {
    await Promise.all([runOnce.close(), admin.close()])
  }
}
