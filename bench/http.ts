import { fork } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { CLI, Process } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import type { Job } from './load.js'
import { TENANT } from './payment.js'
import { type Contender, IN_FLIGHT, type Sample } from './rounds.js'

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
  return gatewayOn((await startStore('sqlite')).url, upstreamPort, flags)
}

export function gatewayOn(url: string, upstreamPort: number, flags: string[] = [], cli = CLI): Promise<Listening> {
  return listening(
    cli,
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
  ({ port }: Listening, keys: Job['keys'], path = '/pay', callers = IN_FLIGHT): Contender =>
  (ms) =>
    load({ port, path, keys, ms, callers })
