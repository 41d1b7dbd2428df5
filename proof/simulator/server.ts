import type { UnavezEvent } from '../../src/index.js'
import { onceService, routeService, type Service } from './services.js'
import type { Release, Setup } from './setup.js'
import { Machine } from './world.js'

interface Life {
  readonly machine: Machine
  readonly service: Service
}

/** A process that is restarted when it dies, and replaced at a deploy. */
export class Server {
  life: Life
  private readonly lives: Life[] = []

  constructor(
    private readonly setup: Setup,
    private readonly name: string,
    private release: Release,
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
    void this.close()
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

  private boot(): Life {
    const { setup, release } = this
    const { world } = setup
    const machine = new Machine(world, `${this.name}.${this.lives.length + 1}`)
    const serviceOf = world.work === 'once' || world.work === 'defined' ? onceService : routeService
    const life = { machine, service: serviceOf(setup, machine, release) }
    this.lives.push(life)
    world.note(machine.name, () => `boots the ${release} release`)
    life.service.subscribe((event) => this.hear(event))
    machine.onDeath = () =>
      world.clock.after(world.random.between(50, 2000), () => {
        if (this.life === life) this.life = this.boot()
      })
    return life
  }

  private hear(event: UnavezEvent): void {
    const { world, alarms } = this.setup
    if (event.type === 'verdict' || event.type === 'contradiction') world.count(`${event.type}s`)
    if (event.type === 'claimed' && event.continues) world.count('resumptions')
    if (event.type === 'fault' && event.source === 'record') alarms.push(event.message)
    // Only a false verdict can be contradicted. In a roll-out, "executed" may speak of a run that was never recorded.
    if (event.type === 'contradiction' && world.mode !== 'operation-id' && world.change !== 'rollout') {
      alarms.push(`a contradiction on ${event.tenant}/${event.key}`)
    }
  }
}
