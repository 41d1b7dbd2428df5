/** The real product in one process, behind a route or a `once` call. */

import { Markers } from '../../src/gateway/tenants/markers.js'
import { type StoredResponse, toResponse } from '../../src/http/response.js'
import { type Author, HANDLER } from '../../src/http/run/outcome.js'
import { Pass, Run } from '../../src/http/run/run.js'
import { createGuard, createOnce, OnceError, type PlainOperation } from '../../src/index.js'
import type { Answer, Asked, Job } from './auditor.js'
import { Checkout, type Result } from './checkout.js'
import type { Defer } from './database.js'
import { hooksOf, pay } from './payment.js'
import type { Program } from './server.js'
import { type Release, type Setup, SILENT } from './setup.js'
import { type Machine, TIMING, WINDOW } from './world.js'

export type Reply = Omit<Answer, 'at'>

/** How one caller sends all its requests. */
export interface Manner {
  /** It stands for the tenant where credentials rotate. */
  readonly credential: string
  /** It asks for a 202, where the operation is a defined one. */
  readonly onlyStarts: boolean
}

export interface Service extends Program {
  handle(asked: Asked, manner: Manner): Promise<Reply>
}

export function serviceOf(setup: Setup, machine: Machine, release: Release): Service {
  const { work } = setup.world
  return (work === 'once' || work === 'defined' ? onceService : routeService)(setup, machine, release)
}

function routeService(setup: Setup, machine: Machine, release: Release): Service {
  const { world, profile } = setup
  const isObserving = world.change === 'rollout' && release === 'old'
  const guard = createGuard<Defer>({
    ...sharedOptions(setup, machine, release),
    ...hooksOf(setup, machine),
    profile,
    mode: isObserving ? 'observe' : 'enforce',
    tenantHeaders: world.change === 'account header' && release === 'new' ? ['account'] : [],
  })
  const route = guard.route({
    resumable: world.hasSteps,
    transaction: world.mode === 'transaction',
    repeatable: world.work === 'repeatable payment' ? WINDOW : undefined,
  })
  const markers = world.change === 'credential' ? new Markers(guard.engine) : undefined

  /** For each key, how many of its runs here have no claim yet. */
  const unclaimed = new Map<string, number>()
  const countUnclaimed = ({ tenant, key }: Pick<Job, 'tenant' | 'key'>, change: number): number => {
    const count = (unclaimed.get(`${tenant} ${key}`) ?? 0) + change
    unclaimed.set(`${tenant} ${key}`, count)
    return count
  }
  if (isObserving) guard.subscribe((event) => event.type === 'claimed' && countUnclaimed(event, -1))

  async function respond(asked: Asked, { credential }: Manner): Promise<StoredResponse> {
    const { id, tenant, key, amount } = asked
    const headers: Record<string, string> = { [profile.header.toLowerCase()]: key, account: 'main' }
    const header = (name: string): string | undefined => headers[name]
    // Where credentials rotate, two tenants who sent the same key and body would be taken for one.
    const body = Buffer.from(JSON.stringify({ amount, payer: markers && tenant }))
    const since = world.clock.now
    const run = await route.begin(
      {
        method: 'POST',
        url: '/pay',
        header,
        body: () => body,
        afterClaim: (claim) => markers?.afterClaim(claim, header),
      },
      { tenant: markers ? credential : tenant },
      'POST /pay',
    )
    if (!(run instanceof Run || run instanceof Pass)) return run
    if (isObserving) {
      world.count('observed runs')
      asked.observed = { since, recordedAt: countUnclaimed(asked, 1) > 0 ? undefined : world.clock.now }
    }
    world.note(machine.name, () => `runs request ${id}`)
    const work = world.hasSteps
      ? new Checkout(setup, machine, run.operation, { tenant, key, amount }, id).run(setup.plans[release])
      : pay(setup, machine, run.operation, asked)
    let author: Author = HANDLER
    const result = await work.catch((error): Result => {
      author = { by: 'error-handler', error }
      return { status: 429, body: 'rate limited, says the framework of a throw' }
    })
    // The answer of a run with steps counts as saved however long it takes.
    if (!world.hasSteps) asked.workEndedAt = world.clock.now
    const response = toResponse(result)
    if (run instanceof Pass) return response
    const delivery = await run.finish(response, author)
    return 'instead' in delivery
      ? delivery.instead
      : { ...response, headers: { ...response.headers, ...delivery.headers } }
  }

  return {
    async handle(asked, manner) {
      const { status, headers, body } = await respond(asked, manner)
      return {
        status,
        // Stripe's profile spells the codes in lower case.
        body: `${Buffer.from(body)}`.replace(/idempotency_\w+/g, (code) => code.toUpperCase()),
        replayed: 'idempotent-replayed' in headers,
        provisional: 'idempotency-status' in headers,
      }
    },
    subscribe: (listener) => guard.subscribe(listener),
    close: () => guard.close(),
  }
}

function onceService(setup: Setup, machine: Machine, release: Release): Service {
  const { world } = setup
  const once = createOnce<Defer>(sharedOptions(setup, machine, release))

  async function checkOut(job: Job, operation: PlainOperation<Defer>, requestId?: number): Promise<Result> {
    world.note(machine.name, () => `runs ${job.tenant}/${job.key}`)
    const result = await new Checkout(setup, machine, operation, job, requestId).run(setup.plans[release])
    // Outside HTTP a status means nothing, so a handler that has no result throws.
    if (typeof result.body === 'string' && result.body !== 'nothing was sent') throw new Error(result.body)
    return result
  }
  const retries = {
    backoff: 300,
    maxBackoff: 2000,
    maxAttempts: world.hasOperator ? world.random.pick([3, 20]) : Infinity,
    concurrency: world.random.pick([1, 8]),
  }
  const defined =
    world.work === 'defined'
      ? once.define('checkout', (job: Job, operation) => checkOut(job, operation), retries)
      : undefined

  async function call({ id, tenant, key, amount }: Asked, { onlyStarts }: Manner): Promise<Result> {
    const job = { tenant, key, amount }
    const wait = world.random.chance(0.5)
    if (!defined) return once(key, job, (operation) => checkOut(job, operation, id), { tenant, wait, resumable: true })
    if (!onlyStarts) return defined(key, job, { tenant, wait })
    await defined.start(key, job, { tenant })
    return { status: 202, body: 'started' }
  }

  return {
    async handle(asked, manner) {
      const { status, body } = await call(asked, manner).catch(resultOfError)
      return {
        status,
        body: typeof body === 'string' ? body : JSON.stringify(body),
        replayed: false,
        provisional: false,
      }
    },
    subscribe: (listener) => once.subscribe(listener),
    close: () => once.close(),
  }
}

function resultOfError(error: unknown): Result {
  if (!(error instanceof OnceError)) return { status: 500, body: 'the handler threw' }
  return { status: error.code === 'IDEMPOTENCY_STORE_UNAVAILABLE' ? 503 : 409, body: error.code }
}

export function sharedOptions({ world, database, secrets }: Setup, machine: Machine, release: Release) {
  return {
    ...TIMING,
    name: 'payments',
    namespace: world.change === 'namespace' && release === 'new' ? 'shop' : undefined,
    store: database.connect(machine),
    secrets,
    runtime: machine.runtime,
    logger: SILENT,
  }
}
