/** The id that a person is told to ask the provider about is one that the provider received. */
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { parse } from 'csv-parse/sync'
import { expect, onTestFinished, test } from 'vitest'
import { PATHS } from '../../apps/payments/paths.js'
import { startSandbox } from '../../apps/payments/sandbox/server.js'
import { bookAt, startPayments } from '../../harness/payments.js'
import { scratchFolder, until } from '../../harness/processes.js'
import { releasedVersion } from '../../harness/released.js'
import { serve, unavez } from '../support/http.js'
import { LONG } from '../support/long.js'
import { startDeployment, WEBHOOK_SECRET } from '../support/payments.js'

/** The sandbox pays each of these, and then fails. */
const REQUESTS = {
  payout: [PATHS.PAYOUT, { phoneNumber: '3000000500', amount: 1000 }],
  payin: [PATHS.PAYIN_PUSH, { phoneNumber: '3000000500', amount: 7 }],
  charge: [PATHS.CHARGE, { amount: 500, currency: 'usd' }],
}

/** Payments that stay in doubt, because no void reaches the sandbox and no webhook comes back until `mend`. */
async function paymentsInDoubt(checkout?) {
  const sandbox = await startSandbox({ port: 0, book: join(scratchFolder(), 'book.db'), webhookSecret: WEBHOOK_SECRET })
  onTestFinished(() => sandbox.close())
  let isMended = false
  const road = await serve(async (req, res) => {
    const isVoid = req.url.endsWith('/void')
    if (isVoid && !isMended) return res.destroy()
    const body = req.method === 'POST' ? await new Response(req).text() : null
    const headers = { 'content-type': 'application/json' }
    const answer = await fetch(sandbox.url + req.url, { method: req.method, headers, body })
    res.writeHead(answer.status).end(await answer.text())
  })
  const closedDoor = await serve((_req, res) => res.writeHead(503).end())
  const settings = { PROVIDER_URL: road.url, PUBLIC_URL: closedDoor.url, SETTLE_DELAY_MS: '600000' }
  const api = await startDeployment('sqlite', settings, checkout)
  const send = (key) => api.send(REQUESTS[key][0], key, REQUESTS[key][1])
  for (const key of Object.keys(REQUESTS)) expect((await send(key)).status).toBe(502)

  const keys = async (...args) => (await unavez(['keys', ...args, '--store', api.keysUrl])).stdout
  return {
    api,
    keys,
    book: await bookAt(sandbox.url),
    worksheet: async () => parse(await keys('list', '--worksheet'), { bom: true, columns: true }),
    /** What the provider says of an id. */
    ask: async (id) => (await (await fetch(`${sandbox.url}/orders/${id}/void`, { method: 'POST' })).json()).state,
    async upgrade() {
      await api.servers[0].process.kill()
      // An old key's retry only reads the ledger, so it is the background that asks the provider.
      api.servers[0] = await startPayments({ ...api.env, SETTLE_DELAY_MS: '100' })
    },
    async expectPaidOnce() {
      isMended = true
      for (const key of Object.keys(REQUESTS)) {
        const { json } = await until(`${key} is confirmed`, async () => {
          const answer = await send(key)
          return answer.status === 200 && answer
        })
        expect([(json.data ?? json).status, (await api.calls(key)).length]).toEqual(['COMPLETED', 1])
      }
      expect(await api.audit()).toEqual([])
    },
  }
}

test('the worksheet, `keys show`, the admin API and the log name the id that the provider paid', async () => {
  const { api, keys, book, worksheet, ask, expectPaidOnce } = await paymentsInDoubt()
  const server = api.servers[0].process
  const authorization = `Bearer ${readFileSync(join(api.env.DATA_DIR, 'console-token'), 'utf8').trim()}`
  const consoleUrl = /Console +(http:\/\/[\d.:]+)/.exec(server.output)[1]
  const listed = await (await fetch(`${consoleUrl}/api/keys?state=unknown`, { headers: { authorization } })).json()
  const rows = await worksheet()

  for (const { reference, operationId } of book) {
    const work = listed.keys.find(({ key }) => key === reference)
    expect(work.steps.find(({ name }) => name === work.stepInDoubt).id).toBe(operationId)
    expect(await keys('show', work.key, '--tenant', work.tenant)).toMatch(RegExp(`provider +in-doubt +${operationId}`))
    expect(rows.find(({ key }) => key === work.key).providerId).toBe(operationId)
    await expect.poll(() => server.output).toContain(`"providerId":"${operationId}"`)
  }
  expect(await Promise.all(rows.map(({ providerId }) => ask(providerId)))).toEqual(Array(3).fill('paid'))
  await expectPaidOnce()
})

test('an order that comes after the provider has denied either of its ids is refused', async () => {
  const sandbox = await startSandbox({ port: 0, book: join(scratchFolder(), 'book.db'), webhookSecret: WEBHOOK_SECRET })
  onTestFinished(() => sandbox.close())
  const post = (path, body) =>
    fetch(sandbox.url + path, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(body),
    }).then((response) => response.json())
  for (const kind of ['payout', 'payin']) {
    for (const denied of ['operationId', 'requestId']) {
      const ids = { operationId: `step-${kind}-${denied}`, requestId: `request-${kind}-${denied}` }
      await post(`/orders/${ids[denied]}/void`, {})
      const order = { ...ids, kind, amount: 1, currency: 'COP', reference: 'r', party: null, webhookUrl: sandbox.url }
      const answers = [await post('/orders', order)]
      for (const id of Object.values(ids)) answers.push(await post(`/orders/${id}/void`, {}))
      expect(answers).toEqual(Array(3).fill({ state: 'voided' }))
    }
  }
})

test('after an upgrade, nobody is sent to ask about a step whose id 0.2.0 did not send', LONG, async () => {
  const { book, worksheet, upgrade, expectPaidOnce } = await paymentsInDoubt(await releasedVersion('0.2.0'))
  await upgrade()
  const asked = async () => (await worksheet()).map(({ providerId }) => providerId).sort()
  await expect.poll(asked).toEqual(book.map(({ operationId }) => operationId).sort())
  await expectPaidOnce()
})

test('a payment that a person wrongly freed under 0.2.0 is not sent again', LONG, async () => {
  const released = await releasedVersion('0.2.0')
  const { api, keys, worksheet, upgrade, expectPaidOnce } = await paymentsInDoubt(released)
  await api.servers[0].process.kill()
  await unavez(['store', 'init', '--store', api.keysUrl])
  const verdict = ['--step', 'provider', '--not-executed', '--force', '--reason', 'The provider does not know the id.']
  for (const { tenant, key } of (await worksheet()).filter(({ step }) => step))
    await keys('resolve', key.replace(/^'/, ''), '--tenant', tenant, ...verdict)
  expect((await api.openKeys()).filter(({ state }) => state === 'paused')).toHaveLength(3)
  await upgrade()
  await expectPaidOnce()
})
