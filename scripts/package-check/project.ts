import { execFileSync } from 'node:child_process'
import { cpSync, readFileSync, writeFileSync } from 'node:fs'
import { delimiter, dirname, join } from 'node:path'
import { ROOT, scratchFolder } from '../../harness/processes.js'

export const MANIFEST: { version: string; exports: Record<string, unknown>; peerDependencies: Record<string, string> } =
  JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8'))

const QUIET = { DO_NOT_TRACK: '1', DENO_NO_UPDATE_CHECK: '1', npm_config_update_notifier: 'false' }

/** A newcomer's empty folder, in which `node` is the given program. It has a copy of `programs/`. */
export class Project {
  readonly cwd = scratchFolder()
  readonly env: NodeJS.ProcessEnv

  constructor(node: string) {
    const PATH = [dirname(node), process.env.PATH].join(delimiter)
    this.env = { ...process.env, ...QUIET, PATH }
    this.write('package.json', '{ "type": "module" }')
    cpSync(join(import.meta.dirname, 'programs'), this.cwd, { recursive: true })
  }

  /** Gives the standard output. If the program fails, the error has its standard error. */
  run(command: string, ...args: string[]): string {
    return execFileSync(command, args, { cwd: this.cwd, env: this.env, encoding: 'utf8', stdio: 'pipe' })
  }

  write(name: string, text: string): void {
    writeFileSync(join(this.cwd, name), text)
  }

  /** What `node_modules` takes on disk. */
  megabytes(): number {
    return Math.round(Number.parseInt(this.run('du', '-sk', 'node_modules'), 10) / 1024)
  }
}
