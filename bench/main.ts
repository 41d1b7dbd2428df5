// npm run bench -- [--rounds 5] [--seconds 3] [--sized 200000] [--stored 10000000] [--unknown 1000000] [--times 1] [--outage 60]
//   [--restarts 50] [--copied 1000000] [--settled 10000] [--waiting 1000000] [--batch 10000] [--lines 1000000] [--load NAME]…
//   [--section NAME]… [--chart FILE] [PART…]
import { writeFileSync } from 'node:fs'
import { cpus, totalmem } from 'node:os'
import { parseArgs } from 'node:util'
import { cleanUp } from '../harness/processes.js'
import { bounded } from './bounded.js'
import { chartOf } from './chart.js'
import { copyOfStore } from './copy.js'
import { gateway } from './gateway.js'
import { bytesPerKey, fullStore } from './growth.js'
import { besidePeers } from './libraries.js'
import { gatewayMemory } from './memory.js'
import { besidePostgres, bytesOnOtherServers } from './other-servers.js'
import { outage } from './outage.js'
import { besideRelease, drainingBesideRelease, pathOfOneKey } from './released.js'
import { restarts } from './restarts.js'
import type { Verdict } from './rounds.js'
import { settleFromFile } from './settle.js'
import { reconcileStatement } from './statement.js'
import { besideDbos, resumingAfterKill } from './steps.js'
import { groupCommit } from './stores.js'
import { costOfUnique } from './unique.js'
import { manyUnknown } from './unknown.js'
import { killedBatch, manyWaiting } from './waiting.js'
import { wide } from './wide/index.js'

const number = (fallback: number) => ({ type: 'string', default: `${fallback}` }) as const
const options = {
  rounds: number(5),
  seconds: number(3),
  sized: number(200_000),
  stored: number(10_000_000),
  unknown: number(1_000_000),
  copied: number(1_000_000),
  outage: number(60),
  restarts: number(50),
  settled: number(10_000),
  waiting: number(1_000_000),
  batch: number(10_000),
  lines: number(1_000_000),
  times: number(1),
  load: { type: 'string', multiple: true },
  section: { type: 'string', multiple: true },
  chart: { type: 'string' },
} as const
const { values, positionals } = parseArgs({ allowPositionals: true, options })
const timing = { rounds: Number(values.rounds), roundMs: 1000 * Number(values.seconds) }
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(130))

const PARTS: Record<string, () => Promise<Verdict[]>> = {
  wide: () => wide(timing, values.section),
  fastify: () => besidePeers(timing, 'Fastify', 'near'),
  express: () => besidePeers(timing, 'Express', 'near'),
  'fastify-link': () => besidePeers(timing, 'Fastify', 'far'),
  'express-link': () => besidePeers(timing, 'Express', 'far'),
  steps: () => besideDbos(timing),
  defined: () => drainingBesideRelease(timing),
  resume: resumingAfterKill,
  released: () => besideRelease(timing),
  path: pathOfOneKey,
  commit: async () => [...(await groupCommit(timing)), ...(await besidePostgres(timing))],
  unique: () => costOfUnique(timing),
  gateway: () => gateway(timing),
  full: () => fullStore(timing, Number(values.stored)),
  unknown: () => manyUnknown(Number(values.unknown)),
  waiting: () => manyWaiting(Number(values.waiting)),
  batch: () => killedBatch(Number(values.batch)),
  size: bytesPerKey,
  sizing: () => bytesOnOtherServers(Number(values.sized)),
  memory: gatewayMemory,
  bounded: () => bounded(Number(values.times), values.load),
  copy: () => copyOfStore(Number(values.copied)),
  outage: () => outage(Number(values.outage)),
  settle: () => settleFromFile(Number(values.settled)),
  statement: () => reconcileStatement(Number(values.lines)),
  restarts: () => restarts(Number(values.restarts)),
}

console.log(
  `${cpus().length} cores of ${cpus()[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`,
)
const verdicts: Verdict[] = []
for (const name of positionals.length > 0 ? positionals : Object.keys(PARTS)) {
  const part = PARTS[name]
  if (!part) throw new Error(`There is no part ${name}. There are: ${Object.keys(PARTS).join(', ')}`)
  verdicts.push(...(await part()))
  cleanUp()
}
if (verdicts.length > 0) console.log('\n| Measure | Target | Measured | |\n|---|---|---|---|')
for (const { measure, target, measured, met } of verdicts)
  console.log(
    `| ${measure} | ${target ?? ''} | ${measured} | ${target === undefined ? '' : met ? 'met' : '**missed**'} |`,
  )
if (values.chart) writeFileSync(values.chart, chartOf(verdicts))
process.exit(0)
