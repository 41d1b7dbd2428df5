import type { UnavezEvent } from '../../src/index.js'
import type { Release, Setup } from './setup.js'
import { FAULTS_END, Machine, TIMING, type World } from './world.js'

/** The product, as one process has set it up. */
export interface Program {
  subscribe(listener: (event: UnavezEvent) => void): void
  close(): Promise<void>
}

interface Life<Service> {
  readonly machine: Machine
  readonly service: Service
}

/** A process that is restarted when it dies, and replaced at a deploy. */
export class Server<Service extends Program = Program> {
  life: Life<Service>
  private readonly lives: Life<Service>[] = []
  private isOff = false

  constructor(
    private readonly setup: Setup,
    private readonly name: string,
    private release: Release,
    private readonly serviceOf: (machine: Machine, release: Release) => Service,
  ) {
    this.life = this.boot()
  }

  /** The names of its processes that have neither died nor closed. */
  get alive(): string[] {
    return this.lives.filter(({ machine }) => !machine.dead).map(({ machine }) => machine.name)
  }

  /** The new process starts at once, and the old one finishes its work beside it. */
  deploy(release: Release): void {
    this.setup.world.count('deploys')
    this.release = release
    if (this.isOff) return
    void this.close()
    this.life = this.boot()
  }

  /** All its processes die, and none starts until it is switched on. */
  switchOff(): void {
    this.isOff = true
    for (const { machine } of this.lives) machine.dead = true
  }

  switchOn(): void {
    this.isOff = false
    this.life = this.boot()
  }

  async close(): Promise<void> {
    const { machine, service } = this.life
    machine.onDeath = undefined
    await service.close()
    // The answers that are ready still go out.
    await machine.sleep(1)
    machine.dead = true
  }

  private boot(): Life<Service> {
    const { setup, release } = this
    const { world } = setup
    const machine = new Machine(world, `${this.name}.${this.lives.length + 1}`)
    const life = { machine, service: this.serviceOf(machine, release) }
    this.lives.push(life)
    world.note(machine.name, () => `boots the ${release} release`)
    life.service.subscribe((event) => this.hear(event))
    machine.onDeath = () =>
      world.clock.after(world.random.between(50, 2000), () => {
        if (this.life === life && !this.isOff) this.life = this.boot()
      })
    return life
  }

  private hear(event: UnavezEvent): void {
    const { world, alarms } = this.setup
    if (event.type === 'verdict' || event.type === 'contradiction') world.count(`${event.type}s`)
    if (event.type === 'claimed' && event.continues) world.count('resumptions')
    if (event.type === 'fault' && event.source === 'record') alarms.push(event.message)
    // Only a false verdict can be contradicted. In a roll-out, "executed" may speak of a run that was never recorded.
    // Operations have contradictions of other kinds too, and their auditor judges those.
    const mayBeTrue = world.mode === 'operation-id' || world.change === 'rollout' || world.work === 'operations'
    if (event.type === 'contradiction' && !mayBeTrue) alarms.push(`a contradiction on ${event.tenant}/${event.key}`)
  }
}

/** Two or three, of either release. */
export function startServers<Service extends Program>(
  setup: Setup,
  serviceOf: (machine: Machine, release: Release) => Service,
): Server<Service>[] {
  const { random } = setup.world
  return Array.from(
    { length: random.between(2, 3) },
    (_, index) => new Server(setup, `server${index + 1}`, random.pick(['old', 'new']), serviceOf),
  )
}

/** Gives a line for each process that still has an attempt or owes the store a write, and so cannot close at once. */
export async function closeServers({ clock }: World, servers: readonly Server[]): Promise<string[]> {
  for (const server of servers) void server.close()
  await clock.runUntil(clock.now + TIMING.storeTimeout)
  return servers.flatMap(({ alive }) => alive).map((name) => `${name}, which does not close`)
}

/**
 * Deploys and rolls back, one server at a time. Once the faults have stopped, each release gets all the servers in
 * turn, because a key whose steps one release has recorded may be held by the other.
 */
export async function deploy(
  { clock, random }: World,
  servers: readonly Server[],
  hasEnded: () => boolean,
): Promise<void> {
  while (clock.now < FAULTS_END) {
    await clock.sleep(random.between(1000, 8000))
    random.pick(servers).deploy(random.pick(['old', 'new']))
  }
  for (let turn = 0; !hasEnded(); turn++) {
    for (const server of servers) server.deploy(turn % 2 === 0 ? 'old' : 'new')
    await clock.sleep(15_000)
  }
}
