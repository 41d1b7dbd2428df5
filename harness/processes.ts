import { type ChildProcess, type SpawnOptions, spawn, spawnSync } from 'node:child_process'
import { randomInt } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { createServer } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'

export const ROOT = join(import.meta.dirname, '..')
export const CLI = join(ROOT, 'dist/ops/commands/main.js')

const alive = new Set<Process>()
const folders: string[] = []

/** Ends every process, and removes every folder, that this process made through the harness. */
export function cleanUp(): void {
  for (const started of alive) started.signal('SIGKILL')
  for (const folder of folders.splice(0)) rmSync(folder, { recursive: true, force: true, maxRetries: 5 })
}
process.on('exit', cleanUp)

export function scratchFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), 'unavez-test-'))
  folders.push(folder)
  return folder
}

/** Below the range of outgoing connections, so that it is still free after a restart. A cluster's bus is 10,000 up. */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = randomInt(10_100, 20_000)
    const server = createServer().listen(port, '127.0.0.1')
    if (await once(server, 'listening').catch(() => false)) {
      await once(server.close(), 'close')
      return port
    }
  }
}

/** Polls for a state that nothing announces. A throw counts as "not yet". */
export async function until<T>(what: string, look: () => T | Promise<T>, timeoutMs = 30_000): Promise<NonNullable<T>> {
  const deadline = performance.now() + timeoutMs
  for (let cause: unknown; ; await sleep(20)) {
    try {
      const found = await look()
      if (found) return found
    } catch (error) {
      cause = error
    }
    if (performance.now() > deadline) throw new Error(`Gave up waiting until ${what}`, { cause })
  }
}

export class Process {
  readonly child: ChildProcess
  readonly exited: Promise<number | null>
  /** Both streams, or their last megabytes. */
  output = ''

  constructor(command: string, args: readonly string[], options: SpawnOptions = {}) {
    this.child = spawn(command, args, {
      cwd: ROOT,
      ...options,
      env: { ...process.env, ...options.env },
      stdio: ['ignore', 'pipe', 'pipe'],
    })
    alive.add(this)
    const keep = (text: string): void => {
      this.output = (this.output.length > 4e6 ? this.output.slice(-2e6) : this.output) + text
    }
    for (const stream of [this.child.stdout, this.child.stderr]) stream?.setEncoding('utf8').on('data', keep)
    this.exited = once(this.child, 'close').then(([code]) => code)
    this.child.on('exit', () => alive.delete(this))
  }

  /** The first group of the first match in the output. */
  async printed(pattern: RegExp): Promise<string> {
    let ended = false
    void this.exited.then(() => (ended = true))
    await until(`a process prints ${pattern}`, () => ended || pattern.test(this.output), 90_000)
    const match = pattern.exec(this.output)
    if (!match) throw new Error(`The process ended:\n${this.output}`)
    return match[1] ?? match[0]
  }

  /** To its children too, since PostgreSQL's are in no process group of ours. */
  signal(signal: NodeJS.Signals): void {
    if (!alive.has(this)) return
    if (signal !== 'SIGCONT') this.child.kill('SIGSTOP')
    const children = spawnSync('pgrep', ['-P', `${this.child.pid}`], { encoding: 'utf8' }).stdout?.match(/\d+/g) ?? []
    for (const pid of children) {
      try {
        process.kill(Number(pid), signal)
      } catch {
        // It has ended by itself.
      }
    }
    this.child.kill(signal)
  }

  async kill(): Promise<void> {
    this.signal('SIGKILL')
    await this.exited
  }

  terminate(): Promise<number | null> {
    this.child.kill('SIGTERM')
    return this.exited
  }
}

/** A server that can be killed and started again, on the same port and data. */
export class Server {
  process!: Process

  constructor(
    readonly url: string,
    readonly port: number,
    private readonly launch: () => Promise<Process>,
    /** Where it keeps its data, if it has any. */
    readonly folder?: string,
  ) {}

  async start(): Promise<this> {
    this.process = await this.launch()
    return this
  }

  async crashAndRestart(): Promise<void> {
    await this.process.kill()
    await this.start()
  }
}
