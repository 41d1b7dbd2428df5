import { type Author, HANDLER } from '../../src/http/author.js'
import { type StoredResponse, toResponse } from '../../src/http/response.js'
import type { Route } from '../../src/http/route.js'
import { Run } from '../../src/http/run.js'
import { createGuard, type Guard, type KeyInfo, type Profile, profiles, type Verdict } from '../../src/index.js'
import type { Asked } from './auditor.js'
import type { Database, Defer } from './database.js'
import { type Provider, responseFor } from './provider.js'
import { Machine, TIMING, type World } from './world.js'

export const SILENT = { info() {}, warn() {}, error() {} }

export interface Setup {
  readonly world: World
  readonly database: Database
  readonly provider: Provider
  readonly profile: Profile
  readonly hasLookup: boolean
  readonly hasReconciler: boolean
}

export function setUp(world: World, database: Database, provider: Provider): Setup {
  const { random } = world
  const named = random.pick(Object.values(profiles))
  // A decline is this API's final word under every profile.
  const profile = { ...named, outcomes: { ...named.outcomes, 402: 'executed' as const } }
  return { world, database, provider, profile, hasLookup: random.chance(0.3), hasReconciler: random.chance(0.75) }
}

/** What the provider's book says now. Whether "not executed" may count yet is the engine's business. */
export function verdictOn(provider: Provider, { operationId }: KeyInfo, by: string): Verdict {
  const effect = provider.find(operationId)
  return effect ? { outcome: 'executed', response: responseFor(effect, by) } : { outcome: 'not-executed' }
}

/** The real guard and engine in a process that is restarted when it dies. */
export class Server {
  machine!: Machine
  guard!: Guard<Defer>
  private route!: Route<Defer>
  private lives = 0

  constructor(
    private readonly setup: Setup,
    private readonly name: string,
  ) {
    this.boot()
  }

  async handle(asked: Asked): Promise<StoredResponse> {
    const { machine, route } = this
    const { world, profile } = this.setup
    const header = (name: string): string | undefined => (name === profile.header.toLowerCase() ? asked.key : undefined)
    const body = (): Buffer => Buffer.from(`{"amount":${asked.amount}}`)
    const step = await route.begin({ method: 'POST', url: '/pay', header, body }, { tenant: asked.tenant }, 'POST /pay')
    if (!(step instanceof Run)) return step
    world.note(machine.name, () => `runs request ${asked.id}`)
    let author: Author = HANDLER
    const response = await this.pay(machine, asked, step).catch((error) => {
      author = { by: 'error-handler', error }
      return toResponse({ status: 429, body: 'rate limited, says the framework of a throw' })
    })
    asked.workEndedAt = world.clock.now
    const delivery = await step.finish(response, author)
    return 'instead' in delivery
      ? delivery.instead
      : { ...response, headers: { ...response.headers, ...delivery.headers } }
  }

  private async pay(machine: Machine, asked: Asked, { operation }: Run<Defer>): Promise<StoredResponse> {
    const { world, provider } = this.setup
    const { random } = world
    const startedAt = world.clock.now
    await machine.sleep(world.strikes('provider') ? random.between(0, 5000) : 1)
    if (world.strikes('provider') && random.chance(0.1)) {
      operation.setOutcome('not-executed')
      return toResponse({ status: 500, body: 'nothing was sent' })
    }
    const effect = world.mode === 'transaction' ? provider.draft(asked) : undefined
    if (effect) operation.transaction(() => provider.record(operation.id, effect))
    const reply = effect ?? (await provider.order(machine, asked, operation.id, startedAt))
    if (world.strikes('provider') && random.chance(0.15))
      throw Object.assign(new Error('after the effect'), { status: 429 })
    if (reply === 'rate-limited') return toResponse({ status: 429, body: 'rate limited' })
    return toResponse(
      reply === 'error' ? { status: 502, body: 'the provider failed' } : responseFor(reply, `request ${asked.id}`),
    )
  }

  private boot(): void {
    const { world, database, provider, profile, hasLookup, hasReconciler } = this.setup
    const machine = new Machine(world, `${this.name}.${++this.lives}`)
    machine.onDeath = () => world.clock.after(world.random.between(50, 2000), () => this.boot())
    const reconcile = async (key: KeyInfo): Promise<Verdict | undefined> => {
      const verdict = verdictOn(provider, key, machine.name)
      await machine.sleep(world.strikes('provider') ? world.random.between(0, 2000) : 5)
      return world.strikes('provider') && world.random.chance(0.3) ? undefined : verdict
    }
    const lookup = async ({ operationId }: KeyInfo): Promise<ReturnType<typeof responseFor> | undefined> => {
      await machine.sleep(5)
      const effect = provider.find(operationId)
      return effect && responseFor(effect, 'lookup')
    }
    this.machine = machine
    this.guard = createGuard({
      ...TIMING,
      name: 'payments',
      profile,
      store: database.connect(machine),
      runtime: machine.runtime,
      logger: SILENT,
      transaction: world.mode === 'transaction',
      lookup: hasLookup ? lookup : undefined,
      reconcile: hasReconciler ? reconcile : undefined,
    })
    this.guard.subscribe((event) => {
      if (event.type === 'verdict' || event.type === 'contradiction') world.count(`${event.type}s`)
    })
    this.route = this.guard.route({})
  }
}
