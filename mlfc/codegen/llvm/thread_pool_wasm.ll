; What thread_pool.ll takes from POSIX, for WebAssembly with shared memory. A browser's main thread
; may not block, so only a worker that waits for a condition does. The loader starts the threads.

%Thread = type {
  [1048560 x i8], ; 0 stack, which grows down from the next member
  ptr,            ; 1 start
  ptr,            ; 2 argument
  i32             ; 3 has ended
}

; Has a new thread set its stack pointer to %stack, and call @mlfc_thread_main. Returns 0 if it will.
declare i32 @spawn(ptr %thread, ptr %stack) "wasm-import-module"="mlfc" "wasm-import-name"="spawn"
declare i32 @llvm.wasm.memory.atomic.wait32(ptr, i32, i64)
declare i32 @llvm.wasm.memory.atomic.notify(ptr, i32)

define void @mlfc_thread_main(ptr %thread) nounwind {
  %start.p = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %argument.p = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %ended.p = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %start = load ptr, ptr %start.p
  %argument = load ptr, ptr %argument.p
  call ptr %start(ptr %argument)
  store atomic i32 1, ptr %ended.p release, align 4
  ret void
}

define internal i32 @pthread_create(ptr %result, ptr %options, ptr %start, ptr %argument) nounwind {
entry:
  %thread = call ptr @calloc(ptr inttoptr (i32 1 to ptr), ptr getelementptr (%Thread, ptr null, i32 1))
  %failed = icmp eq ptr %thread, null
  br i1 %failed, label %refused, label %ask
ask:
  %start.p = getelementptr %Thread, ptr %thread, i32 0, i32 1
  %argument.p = getelementptr %Thread, ptr %thread, i32 0, i32 2
  store ptr %start, ptr %start.p
  store ptr %argument, ptr %argument.p
  store ptr %thread, ptr %result
  %error = call i32 @spawn(ptr %thread, ptr %start.p)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %done, label %refused
done:
  ret i32 0
refused:
  call void @free(ptr %thread)
  ret i32 11  ; EAGAIN
}

define internal i32 @pthread_join(ptr %thread, ptr %result) nounwind {
entry:
  %ended.p = getelementptr %Thread, ptr %thread, i32 0, i32 3
  br label %look
look:
  %ended = load atomic i32, ptr %ended.p acquire, align 4
  %runs = icmp eq i32 %ended, 0
  br i1 %runs, label %look, label %done
done:
  call void @free(ptr %thread)
  ret i32 0
}

define internal i32 @getpid() nounwind {
  ret i32 1
}

define internal i32 @sched_yield() nounwind {
  ret i32 0
}

define internal i32 @pthread_mutex_init(ptr %mutex, ptr %options) nounwind {
  store i32 0, ptr %mutex
  ret i32 0
}

define internal i32 @pthread_mutex_lock(ptr %mutex) nounwind {
entry:
  br label %try
try:
  %was_taken = atomicrmw xchg ptr %mutex, i32 1 acquire
  %ours = icmp eq i32 %was_taken, 0
  br i1 %ours, label %done, label %try
done:
  ret i32 0
}

define internal i32 @pthread_mutex_unlock(ptr %mutex) nounwind {
  store atomic i32 0, ptr %mutex release, align 4
  ret i32 0
}

define internal i32 @pthread_mutex_destroy(ptr %mutex) nounwind {
  ret i32 0
}

; A condition counts its signals, so a wait that began before one does not block after it.
define internal i32 @pthread_cond_init(ptr %condition, ptr %options) nounwind {
  store i32 0, ptr %condition
  ret i32 0
}

define internal i32 @pthread_cond_wait(ptr %condition, ptr %mutex) nounwind {
  %signals = load atomic i32, ptr %condition seq_cst, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @llvm.wasm.memory.atomic.wait32(ptr %condition, i32 %signals, i64 -1)
  call i32 @pthread_mutex_lock(ptr %mutex)
  ret i32 0
}

define internal i32 @pthread_cond_signal(ptr %condition) nounwind {
  atomicrmw add ptr %condition, i32 1 seq_cst
  call i32 @llvm.wasm.memory.atomic.notify(ptr %condition, i32 1)
  ret i32 0
}

define internal i32 @pthread_cond_destroy(ptr %condition) nounwind {
  ret i32 0
}
