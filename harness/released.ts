import { execFile } from 'node:child_process'
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readFileSync,
  renameSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { ROOT } from './processes.js'

const COMMITS = { '0.1.0': 'c3eb749', '0.2.0': 'b293190' }
const CACHE = join(ROOT, '.cache')

export type Release = keyof typeof COMMITS

const run = promisify(execFile)
const builds = new Map<Release, Promise<void>>()

/**
 * The folder of a released version, with its source and its `dist/`, for tests of what it stored. It is built once, and
 * takes its dependencies from this checkout.
 */
export async function releasedVersion(version: Release = '0.1.0'): Promise<string> {
  const folder = join(CACHE, `released-${COMMITS[version]}`)
  if (!existsSync(folder)) {
    if (!builds.has(version)) builds.set(version, build(version, folder))
    await builds.get(version)
  }
  return folder
}

async function build(version: Release, folder: string): Promise<void> {
  const commit = COMMITS[version]
  mkdirSync(CACHE, { recursive: true })
  const draft = mkdtempSync(join(CACHE, 'building-'))
  try {
    await run('git', ['archive', '--output', join(draft, 'source.tar'), commit], { cwd: ROOT }).catch((cause) => {
      const advice = 'If the clone is shallow, run: git fetch --unshallow'
      throw new Error(`This clone lacks commit ${commit}, which is version ${version}. ${advice}`, { cause })
    })
    await run('tar', ['-xf', 'source.tar'], { cwd: draft })
    symlinkSync('../../node_modules', join(draft, 'node_modules'))
    skipTypeCheck(join(draft, 'tsconfig.build.json'))
    await run(process.execPath, ['scripts/build.js'], { cwd: draft })
    // The rename is atomic, so no test sees half a build. If another process got there first, its build serves.
    renameSync(draft, folder)
  } catch (error) {
    if (!existsSync(folder)) throw error
  } finally {
    rmSync(draft, { recursive: true, force: true })
  }
}

/** A release was checked against the types of its day, and this checkout's frameworks may be newer. */
function skipTypeCheck(file: string): void {
  const config = JSON.parse(readFileSync(file, 'utf8'))
  writeFileSync(file, JSON.stringify({ ...config, compilerOptions: { ...config.compilerOptions, noCheck: true } }))
}
