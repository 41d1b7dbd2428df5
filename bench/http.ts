import { fork } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { CLI, Process } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import type { Job } from './load.js'
import { TENANT } from './payment.js'
import { type Contender, race, ratio, type Sample, type Timing, type Verdict } from './rounds.js'

export interface Listening {
  readonly process: Process
  readonly port: number
}

export const REPLAYED_KEYS = 20_000
const generator = fork(join(import.meta.dirname, 'load.ts'))
generator.on('exit', () => process.exit(1))

export async function load(job: Job): Promise<Sample> {
  generator.send(job)
  return (await once(generator, 'message'))[0]
}

export async function listening(...args: string[]): Promise<Listening> {
  const started = new Process(process.execPath, args, { env: { AWS_EC2_METADATA_DISABLED: 'true' } })
  return { process: started, port: Number(await started.printed(/listening on http:\/\/127.0.0.1:(\d+)/)) }
}

export const startServer = (kind: string, url = ''): Promise<Listening> =>
  listening('--import', 'tsx', 'bench/server.ts', kind, url)

export async function startGateway(upstreamPort: number, ...flags: string[]): Promise<Listening> {
  const { url } = await startStore('sqlite')
  return listening(
    CLI,
    'gateway',
    '--upstream',
    `http://127.0.0.1:${upstreamPort}`,
    '--tenant',
    `fixed:${TENANT}`,
    '--store',
    url,
    '--port',
    '0',
    '--route',
    'POST /pay',
    ...flags,
  )
}

export const at =
  ({ port }: Listening, keys: Job['keys'], path = '/pay'): Contender =>
  (ms) =>
    load({ port, path, keys, ms })

export async function gateway(timing: Timing): Promise<Verdict[]> {
  const upstream = await startServer('unguarded')
  const [ours, peer] = await Promise.all([
    startGateway(upstream.port),
    startServer('http-proxy', `http://127.0.0.1:${upstream.port}`),
  ])
  await load({ port: ours.port, path: '/pay', keys: 'remember', count: REPLAYED_KEYS })
  const contenders = {
    'unguarded handler': at(upstream, 'none'),
    '@fastify/http-proxy': at(peer, 'none', '/other'),
    'pass-through': at(ours, 'none', '/other'),
    'new keys': at(ours, 'new'),
    replays: at(ours, 'replay'),
  }
  const samples = await race('Gateway on SQLite', contenders, timing)
  return [
    ratio('Gateway on SQLite, new keys, against its pass-through', samples['new keys'], samples['pass-through'], 0.6),
    ratio(
      'Gateway pass-through, against @fastify/http-proxy',
      samples['pass-through'],
      samples['@fastify/http-proxy'],
      1,
    ),
  ]
}
