/** The sections that send HTTP requests. Each server has its own SQLite store. */
import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { exportJWK, generateKeyPair, SignJWT } from 'jose'
import { createFetch } from '../../dist/client/index.js'
import { CLI, cleanUp, scratchFolder } from '../../harness/processes.js'
import { startStore } from '../../harness/stores.js'
import { type Listening, listening, load } from '../http.js'
import type { Job } from '../load.js'
import { orderFor, TENANT } from '../payment.js'
import { BODIES, LARGE_ANSWER, LARGE_BOTH_WAYS } from './inputs.js'
import { calling, compare, type Row, type Section, type Trial } from './table.js'

type Request = Partial<Job>

const FRAMEWORKS = { 'node:http': false, Express: true, Fastify: true, Koa: true, Hono: true, Fetch: false, Nest: true }
/** A new process needs about so many requests to reach its pace. */
const WARM_UP = { count: 3000 }

const newStore = async (): Promise<string> => (await startStore('sqlite')).url
const start = (file: string, ...args: string[]): Promise<Listening> =>
  listening('--import', 'tsx', `bench/wide/${file}.ts`, ...args)

const sending =
  ({ port }: Listening, request: Request = {}): Trial =>
  (callers, ms) =>
    load({ port, path: '/pay', keys: 'new', ...request, callers, ms })

/** It first shows that the route replays, so that no row times a route that is not guarded. */
async function guarded(server: Listening, request: Request = {}): Promise<Trial> {
  for (const keys of ['remember', 'replay'] as const)
    await load({ port: server.port, path: '/pay', ...request, keys, callers: 4, count: request.keys ? 100 : 4 })
  return sending(server, request)
}

async function warm(starting: Promise<Listening>, request: Request = {}): Promise<Listening> {
  const server = await starting
  await load({ port: server.port, path: '/pay', keys: 'new', ...request, ...WARM_UP })
  return server
}

export const adapters: Section = async (roundMs) => {
  for (const [name, hasWholeApp] of Object.entries(FRAMEWORKS)) {
    const serve = async (mode: string): Promise<Listening> =>
      warm(start('adapter-server', name, mode, await newStore()))
    const [bare, route, whole] = [await serve('bare'), await serve('route'), hasWholeApp && (await serve('whole'))]
    const small = sending(bare)
    const rows: Row[] = [
      [name, await guarded(route), 'unguarded', small],
      [`${name}, large both ways`, await guarded(route, LARGE_BOTH_WAYS), 'unguarded', sending(bare, LARGE_BOTH_WAYS)],
    ]
    if (whole) rows.push([`${name}, whole app`, await guarded(whole), 'unguarded', small])
    await compare(rows, roundMs)
    cleanUp()
  }
}

export const inputs: Section = async (roundMs) => {
  const [bare, ours] = [await warm(start('option-server')), await warm(start('option-server', await newStore()))]
  const requests: Record<string, Request> = {
    ...Object.fromEntries(Object.entries(BODIES).map(([name, body]) => [name, { body }])),
    'A large response': LARGE_ANSWER,
    'A large response, replayed': { ...LARGE_ANSWER, keys: 'replay' },
    'A small response, replayed': { keys: 'replay' },
  }
  for (const [name, request] of Object.entries(requests))
    await compare(
      [[name, await guarded(ours, request), 'unguarded', sending(bare, { ...request, keys: 'new' })]],
      roundMs,
    )
}

export const options: Section = async (roundMs) => {
  const server = await warm(start('option-server', await newStore()))
  const paths = {
    Encryption: '/encrypted',
    'Observe mode': '/observe',
    '`unique`': '/unique',
    '`ignore` and `labels`': '/fields',
    'One step in a route': '/step',
    '`handOver`': '/hand-over',
  }
  for (const [size, request] of [
    ['', {}],
    [', large both ways', LARGE_BOTH_WAYS],
  ] as const) {
    const plain = sending(server, request)
    const rows: Row[] = []
    for (const [name, path] of Object.entries(paths)) {
      const trial = await (path === '/observe' ? sending : guarded)(server, { ...request, path })
      rows.push([name + size, trial, 'a plain guard', plain])
    }
    await compare(rows, roundMs)
  }
}

export const gateway: Section = async (roundMs) => {
  const upstream = `http://127.0.0.1:${(await warm(start('option-server'))).port}`
  const { publicKey, privateKey } = await generateKeyPair('RS256')
  const keySet = JSON.stringify({ keys: [await exportJWK(publicKey)] })
  const issuer = createServer((_request, response) => response.end(keySet))
  await once(issuer.listen(0, '127.0.0.1'), 'listening')
  const jwksUrl = `http://127.0.0.1:${(issuer.address() as AddressInfo).port}`
  const claims = new SignJWT({ sub: TENANT, iss: 'bench', aud: 'bench' }).setExpirationTime('1h')
  const token = await claims.setProtectedHeader({ alg: 'RS256' }).sign(privateKey)
  const headers = { authorization: `Bearer ${token}`, 'x-merchant': TENANT, 'x-api-key': randomUUID() }

  async function serve(settings: object): Promise<Listening> {
    const file = join(scratchFolder(), 'gateway.json')
    writeFileSync(file, JSON.stringify({ upstream, store: await newStore(), port: 0, ...settings }))
    return warm(listening(CLI, 'gateway', '--config', file), { headers })
  }
  const routes = [
    'POST /pay',
    { route: 'POST /fields', keyField: '/reference', unique: '/reference', labels: { order: '/reference' } },
    { route: 'POST /classify', classify: [{ pointer: '/status', equals: ['PROCESSING'], outcome: 'unknown' }] },
  ]
  const fixed = await serve({ tenant: `fixed:${TENANT}`, routes })
  for (const [size, request] of [
    ['', { headers }],
    [', large both ways', LARGE_BOTH_WAYS],
  ] as const) {
    const plain = await guarded(fixed, request)
    const on = (path: string): Promise<Trial> => guarded(fixed, { ...request, path })
    const rows: Row[] = [
      [`Gateway${size}`, plain, 'passed through', sending(fixed, { ...request, path: '/other', keys: 'none' })],
      [`Gateway, \`keyField\`, \`unique\` and \`labels\`${size}`, await on('/fields'), 'no rules', plain],
      [`Gateway, \`classify\`${size}`, await on('/classify'), 'no rules', plain],
    ]
    await compare(rows, roundMs)
  }

  const tenants = {
    header: { tenant: 'header:X-Merchant' },
    'api-key': { tenant: 'api-key:X-Api-Key' },
    jwt: { tenant: 'jwt', jwksUrl, jwtIssuer: 'bench', jwtAudience: 'bench' },
    whoami: { tenant: 'whoami:/me' },
    'forward-auth': { tenant: `forward-auth:${upstream}/me` },
  }
  // The baseline is as new as the others.
  const baseline = sending(await serve({ tenant: `fixed:${TENANT}` }), { headers })
  const rows: Row[] = []
  for (const [name, settings] of Object.entries(tenants))
    rows.push([`Gateway, \`${name}\``, await guarded(await serve(settings), { headers }), '`fixed`', baseline])
  await compare(rows, roundMs)
  issuer.close()
}

export const client: Section = async (roundMs) => {
  const url = `http://127.0.0.1:${(await warm(start('option-server'))).port}/pay`
  const { before, after } = LARGE_BOTH_WAYS.body
  const through = (send: (url: string, init: RequestInit) => Promise<Response>, bodyFor: typeof orderFor): Trial =>
    calling(async () => {
      const reference = randomUUID()
      const init = { method: 'POST', headers: { 'content-type': 'application/json' }, body: bodyFor(reference) }
      assert.equal((await (await send(url, init)).json()).reference, reference)
    })
  const bodies = { 'The client': orderFor, 'The client, large both ways': (key: string) => before + key + after }
  for (const [name, body] of Object.entries(bodies))
    await compare([[name, through(createFetch(), body), '`fetch`', through(fetch, body)]], roundMs, {
      warmUpMs: 8 * roundMs,
    })
}
