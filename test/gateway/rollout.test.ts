/** docs/rollout.md, followed in front of json-server. */
import { readFileSync, writeFileSync } from 'node:fs'
import { createRequire } from 'node:module'
import { expect, onTestFinished, test } from 'vitest'
import { CLI, freePort, Process, ROOT, scratchFolder, until } from '../../harness/processes.js'
import { bearer } from '../support/gateway.js'
import { post, unavez } from '../support/http.js'

const COMMANDS = readFileSync(`${ROOT}/docs/rollout.md`, 'utf8').match(/^npx unavez .*/gm)

async function startJsonServer() {
  const [cwd, port] = [scratchFolder(), await freePort()]
  writeFileSync(`${cwd}/db.json`, JSON.stringify({ payments: [], searches: [] }))
  const bin = createRequire(import.meta.url).resolve('json-server/lib/cli/bin.js')
  const server = new Process(
    process.execPath,
    [bin, 'db.json', '--host', '127.0.0.1', '--port', `${port}`, '--quiet'],
    { cwd },
  )
  onTestFinished(() => server.kill())
  const url = `http://127.0.0.1:${port}`
  const payments = () => fetch(`${url}/payments`).then((response) => response.json())
  await until('json-server listens', payments)
  return { url, count: async () => (await payments()).length }
}

const order = (amount) => JSON.stringify({ amount })

/** Who sends what: caller, key, body, path and method. */
const TRAFFIC = [
  ['good', 'g1', order(1)],
  ['good', 'g2', order(2)],
  ['good', 'g3', order(3), '/payments/1', 'PATCH'],
  ['good', undefined, '{}', '/searches'],
  ['retrying', 'r1', order(4)],
  ['retrying', 'r1', order(4)],
  ['retrying', 'r1', order(4)],
  // json-server answers 500 to an id that it has.
  ['retrying', 'r2', '{"id":1}'],
  ['retrying', 'r3', `${'{"a":'.repeat(300)}1${'}'.repeat(300)}`],
  ['keyless', undefined, order(5)],
  ['keyless', undefined, order(5)],
  ['keyless', undefined, order(6), '/payments/2', 'PATCH'],
  ['sloppy', 'x'.repeat(300), order(7)],
  ['sloppy', 'same', order(8)],
  ['sloppy', 'same', order(9)],
  [undefined, 'anonymous', order(10)],
]

const send = (url, [caller, key, body, path = '/payments', method = 'POST']) =>
  post(url + path, key, body, caller ? bearer(caller) : {}, { method })

/** All of an answer but what belongs to its connection, its moment and the server's own address. */
function comparable({ status, text, headers: { date: _date, connection: _connection, location, ...headers } }) {
  return { status, text, headers, location: location?.replace(/^http:\/\/[^/]+/, '') }
}

test('from observe to enforce by the manual, in front of json-server', async () => {
  const [unguarded, api, cwd] = [...(await Promise.all([startJsonServer(), startJsonServer()])), scratchFolder()]
  const [init, observe, report, optional, listUnknown, enforce] = COMMANDS.map((line) =>
    [...line.replace('http://127.0.0.1:3000', api.url).matchAll(/'(.*?)'|\S+/g)]
      .map(([word, quoted]) => quoted ?? word)
      .slice(2),
  )
  async function start(args) {
    const gateway = new Process(process.execPath, [CLI, ...args, '--port', '0'], { cwd })
    onTestFinished(() => gateway.kill())
    const stop = () => gateway.child.kill('SIGTERM') && gateway.exited
    return { url: await gateway.printed(/listening on (http:[^"]+)/), stop }
  }
  const seen = ({ status, replayed, code, json }) => code ?? `${replayed ? 'replay' : status} ${json.amount}`

  // Two gateways share the traffic, and each is stopped gracefully.
  await unavez(init, { cwd })
  const observers = await Promise.all([start(observe), start(observe)])
  for (const [at, request] of TRAFFIC.entries()) {
    const [expected, observed] = await Promise.all([send(unguarded.url, request), send(observers[at % 2].url, request)])
    expect(comparable(observed)).toEqual(comparable(expected))
  }
  await Promise.all(observers.map(({ stop }) => stop()))
  expect(await api.count()).toBe(await unguarded.count())

  const [text, json] = await Promise.all([unavez(report, { cwd }), unavez([...report, '--json'], { cwd })])
  const { totals, rows, keys } = JSON.parse(json.stdout)
  const faultsOf = ({ route, requests, noKey, badKey, reusedKey, ranTwice, noTenant, tooLarge }) =>
    `${route} ${JSON.stringify({ requests, noKey, badKey, reusedKey, ranTwice, noTenant, tooLarge }, (_, count) => count || undefined)}`
  expect(totals).toMatchObject({ requests: TRAFFIC.length, unrecorded: 0, refused: 0 })
  expect(rows.map(faultsOf).sort()).toEqual([
    'PATCH /payments/:id {"requests":1,"noKey":1}',
    'PATCH /payments/:id {"requests":1}',
    'POST /payments {"requests":1,"noTenant":1}',
    'POST /payments {"requests":2,"noKey":2}',
    'POST /payments {"requests":2}',
    'POST /payments {"requests":3,"badKey":1,"reusedKey":1}',
    'POST /payments {"requests":5,"ranTwice":2,"tooLarge":1}',
    'POST /searches {"requests":1,"noKey":1}',
  ])
  expect(keys).toMatchObject([
    { key: 'same', finding: 'reusedKey', times: 2 },
    { key: 'r1', finding: 'ranTwice', times: 3 },
  ])
  expect(text.stdout).toMatch(/POST \/payments +r1 +ran twice +3 /)

  const sloppy = rows.find(({ badKey }) => badKey > 0).tenant
  const guarding = await start(optional.map((word) => word.replace('TENANT', sloppy)))
  expect({
    retry: await send(guarding.url, ['retrying', 'r1', order(4)]).then(seen),
    keyless: await send(guarding.url, ['keyless', undefined, order(11)]).then(seen),
    sloppy: await send(guarding.url, ['sloppy', 'same', order(12)]).then(seen),
  }).toEqual({ retry: 'replay 4', keyless: '201 11', sloppy: '201 12' })
  await guarding.stop()

  const [unknown, enforcing] = await Promise.all([unavez(listUnknown, { cwd }), start(enforce)])
  expect(unknown.stdout).toMatch(/\br2\b/)
  const before = await api.count()
  const answer = (...request) => send(enforcing.url, request).then(seen)
  expect({
    paid: await answer('good', 'g1', order(1)),
    unknown: await answer('retrying', 'r2', '{"id":1}'),
    reused: [await answer('sloppy', 'same', order(8)), await answer('sloppy', 'same', order(12))],
    reusedAgain: await answer('sloppy', 'same', order(13)),
    keyless: await answer('keyless', undefined, order(5)),
    exempt: await answer('good', undefined, order(0), '/searches'),
    newPayments: (await api.count()) - before,
  }).toEqual({
    paid: 'replay 1',
    unknown: 'IDEMPOTENCY_CONFLICT',
    reused: ['replay 8', 'replay 12'],
    reusedAgain: 'IDEMPOTENCY_KEY_REUSED',
    keyless: 'IDEMPOTENCY_KEY_REQUIRED',
    exempt: '201 0',
    newPayments: 0,
  })
}, 120_000)
