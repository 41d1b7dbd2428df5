import { execFile } from 'node:child_process'
import { existsSync, mkdirSync, mkdtempSync, renameSync, rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { ROOT } from './processes.js'

const COMMIT = 'c3eb749'
const CACHE = join(ROOT, '.cache')
const FOLDER = join(CACHE, `released-${COMMIT}`)

const run = promisify(execFile)
let building: Promise<void> | undefined

/**
 * The folder of version 0.1.0, with its source and its `dist/`, for tests of what it stored. It is built once, and
 * takes its dependencies from this checkout.
 */
export async function releasedVersion(): Promise<string> {
  if (!existsSync(FOLDER)) {
    building ??= build()
    await building
  }
  return FOLDER
}

async function build(): Promise<void> {
  mkdirSync(CACHE, { recursive: true })
  const draft = mkdtempSync(join(CACHE, 'building-'))
  try {
    await run('git', ['archive', '--output', join(draft, 'source.tar'), COMMIT], { cwd: ROOT }).catch((cause) => {
      const advice = 'If the clone is shallow, run: git fetch --unshallow'
      throw new Error(`This clone lacks commit ${COMMIT}, which is version 0.1.0. ${advice}`, { cause })
    })
    await run('tar', ['-xf', 'source.tar'], { cwd: draft })
    symlinkSync('../../node_modules', join(draft, 'node_modules'))
    await run(process.execPath, ['scripts/build.js'], { cwd: draft })
    // The rename is atomic, so no test sees half a build. If another process got there first, its build serves.
    renameSync(draft, FOLDER)
  } catch (error) {
    if (!existsSync(FOLDER)) throw error
  } finally {
    rmSync(draft, { recursive: true, force: true })
  }
}
