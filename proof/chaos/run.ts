import { existsSync, mkdtempSync, rmSync, statfsSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { PaymentsClient } from '../../apps/payments/client.js'
import { credentialsFile, newPartner } from '../../apps/payments/credentials.js'
import { startSandbox } from '../../apps/payments/sandbox/server.js'
import { lossy } from '../../harness/link.js'
import { type Partner, startPartner } from '../../harness/payments.js'
import { scratchFolder, until } from '../../harness/processes.js'
import { Random } from '../../harness/random.js'
import { audit, deliveriesTo, type Outcome } from './audit.js'
import { MemoryBook } from './book.js'
import { Fleet } from './fleet.js'
import { Killer } from './kills.js'
import { ask, drive, NOT_YET, newOperation, type Operation, USUAL_PRESSURE } from './load.js'
import { type Aftermath, loseKeys } from './loss.js'
import { Pace } from './pace.js'
import { followUp } from './payins.js'
import type { Stores } from './scenarios.js'

export interface Plan {
  readonly operations: number
  readonly kills: number
  readonly seed: number
}

export interface View {
  progress(): string
  troubles(): Promise<string[]>
}

const QUICK = {
  PROVIDER_TIMEOUT_MS: '2500',
  SETTLE_DELAY_MS: '200',
  SWEEP_INTERVAL_MS: '500',
  LEASE_MS: '2000',
  GRACE_MS: '1000',
  PAYIN_EXPIRY_MS: '6000',
  LOG_LEVEL: 'error',
}
/** With fewer, payouts would queue for the lock on their partner's balance. */
const PARTNERS = 16
/** A delivery costs more than its payment, so a long run gives a webhook only to the partners that make up this many. */
const ENOUGH_WEBHOOKS = 250
const MOST_TROUBLES_SHOWN = 3

/**
 * Three payments processes under retrying load and faults; then the audit. `watch` is given what tells how far the run
 * has come, and what holds it up.
 */
export async function runChaos(
  stores: Stores,
  plan: Plan,
  program: string,
  watch: (view: View) => void,
): Promise<Outcome> {
  const random = new Random(plan.seed)
  const isLong = plan.operations > 2000
  const shared = {
    DATA_DIR: stores.env.KEYS_URL ? folderInMemory() : scratchFolder(),
    WEBHOOK_SECRET: 'a secret for the crash test',
  }
  const credentials = Array.from({ length: PARTNERS }, newPartner)
  writeFileSync(credentialsFile(shared), JSON.stringify({ partners: credentials }))
  const book = new MemoryBook()
  const sandbox = await startSandbox({ port: 0, book, webhookSecret: shared.WEBHOOK_SECRET })
  const providerUrl = sandbox.url
  let faulty = true
  const fate = lossy(random, 0.01, 1500)
  const env = {
    ...shared,
    ...QUICK,
    ...(isLong && { SWEEP_INTERVAL_MS: '2000' }),
    ...stores.env,
    PROVIDER_URL: providerUrl,
  }
  const fleet = await Fleet.start(program, env, () => (faulty ? fate() : 'pass'))
  if (isLong) await fleet.fillCompileCache()

  const { pressure = USUAL_PRESSURE } = stores
  const { attemptTimeoutMs } = pressure
  const patience = {
    attemptTimeoutMs,
    deadlineMs: 2 * attemptTimeoutMs,
    maxAttempts: 4,
    backoffMs: 50,
    fetch: fleet.fetch,
  }
  const firstUrl = fleet.members[0]?.server.url ?? ''
  const callers = credentials.map((one) => ({ client: new PaymentsClient(firstUrl, one, patience), tenant: one.id }))
  const partners = new Map<string, Partner>()
  const withWebhooks = stores.hasWebhooks === false ? 0 : Math.ceil((PARTNERS * ENOUGH_WEBHOOKS) / plan.operations)
  for (const one of credentials.slice(0, withWebhooks)) {
    const partner = await startPartner(new PaymentsClient(firstUrl, one))
    partner.answer = () => (faulty && random.chance(0.1) ? 503 : 200)
    partners.set(one.id, partner)
  }

  const operations: Operation[] = []
  const pace = new Pace(plan.operations, plan.kills + (stores.loss ? 1 : 0))
  const killer = new Killer(fleet, stores, pace, random, plan.kills)
  let aftermath: Aftermath | undefined
  let [answered, askedAgain] = [0, 0]
  watch({
    progress() {
      const rest = `${killer.counts.kills} kills, ${deliveriesTo(partners)} deliveries, ${askedAgain} asked again`
      return `${answered} of ${plan.operations} operations, ${rest}`
    },
    async troubles() {
      const held = operations.filter(({ trouble }) => trouble).slice(0, MOST_TROUBLES_SHOWN)
      const describe = async ({ type, order, tenant, trouble }: Operation): Promise<string> =>
        `${type} ${JSON.stringify(order)}: ${trouble}\n${await fleet.showKey(tenant, order.reference)}`
      return Promise.all(held.map(describe))
    },
  })

  // A charge puts the same work on the store as a payout, and needs no signature, nonce or hold.
  const chargeShare = stores.env.REDIS_URL ? 0.9 : isLong ? 0.8 : 0.25
  function* fresh(): Generator<Operation | typeof NOT_YET> {
    while (!pace.isSpent) {
      while (!pace.admit()) yield NOT_YET
      const operation = newOperation(random, operations.length, callers, chargeShare)
      operations.push(operation)
      yield operation
    }
  }

  async function strike(): Promise<void> {
    const { loss } = stores
    const nextIsDue = (): Promise<boolean> => until('the next fault is due', () => pace.isFaultDue, Infinity)
    // With Redis, the keys of everything but charges are in PostgreSQL.
    const isInStore = ({ type }: Operation): boolean => !stores.env.REDIS_URL || type === 'CHARGE'
    for (let number = 0; number < plan.kills; number++) {
      await nextIsDue()
      await killer.strike(number)
      if (!loss || number > 0) continue
      await nextIsDue()
      await pace.during(async () => {
        aftermath = await loseKeys(loss, operations, providerUrl, isInStore)
      })
    }
  }

  async function askFirst(operation: Operation): Promise<boolean> {
    const ending = operation.ending ?? (await ask(operation))
    if (!ending) return false
    operation.ending = ending
    if (!(await followUp(operation, { fleet, book, providerUrl }))) return false
    answered++
    return true
  }

  async function askAgain(operation: Operation): Promise<boolean> {
    const ending = await ask(operation)
    if (!ending || ending.payment?.status === 'PENDING') return false
    operation.lastWord = ending
    askedAgain++
    return true
  }

  await Promise.all([strike(), drive(fresh(), askFirst, pressure)])
  faulty = false
  const remembered = operations.filter((operation) => !aftermath?.forgotten.has(operation))
  await drive(remembered, askAgain, pressure)

  const { DATABASE_URL, KEYS_URL = DATABASE_URL, REDIS_URL } = stores.env
  const { counts, problems } = await audit({
    operations: remembered,
    storeUrls: [KEYS_URL ?? `sqlite:${join(shared.DATA_DIR, 'keys.db')}`, REDIS_URL].filter((url) => url !== undefined),
    ledgerAt: DATABASE_URL ?? join(shared.DATA_DIR, 'ledger.db'),
    providerUrl,
    partners,
    aftermath,
  })
  await Promise.all([fleet.close(), sandbox.close()])
  for (const partner of partners.values()) partner.close()
  const traffic = {
    requests: fleet.requests,
    'link faults': fleet.members.reduce((sum, { link }) => sum + link.faults, 0),
  }
  return {
    counts: { operations: answered, ...killer.counts, ...traffic, ...counts, ...(await stores.count?.()) },
    problems,
  }
}

/**
 * For a ledger's file with no keys beside it. Each sync of it to a disk would hold up all three processes, and a killed
 * process loses no write either way.
 */
function folderInMemory(): string {
  const room = existsSync('/dev/shm') ? statfsSync('/dev/shm') : undefined
  if (!room || room.bavail * room.bsize < 2 ** 30) return scratchFolder()
  const folder = mkdtempSync('/dev/shm/unavez-test-')
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }))
  return folder
}
